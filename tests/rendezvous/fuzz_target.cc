// scripts/extras/fuzz-rendezvous runs this under libFuzzer, and fuzz_test.cc on seeded mutations.
#include "tests/rendezvous/fuzz_target.h"

#include "absl/time/clock.h"
#include "meshcomm/rendezvous/launcher_line.h"
#include "meshcomm/rendezvous/slurm_lists.h"
#include "meshcomm/rendezvous/sockets.h"
#include "meshcomm/rendezvous/ticket.h"
#include "meshcomm/rendezvous/torch_store.h"
#include "tests/support/checks.h"

namespace meshcomm::test {
namespace {

using namespace internal;

Arrival arrival_of(int rank, const std::string& token) {
  return {token, rank, 2, absl::Now(), {"node", "id", {0, 9}, 7, 8, "socket", "127.0.0.1", 80}};
}

void write_and_finish(const FileDescriptor& socket, const std::string& bytes) {
  EXPECT(send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL) == std::ssize(bytes));
  shutdown(socket.get(), SHUT_WR);
}

struct Connection {
  Connection() {
    int ends[2];
    EXPECT(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0);
    near = FileDescriptor(ends[0]);
    far = FileDescriptor(ends[1]);
  }
  // One on which `bytes` have come, and no more will.
  explicit Connection(const std::string& bytes) : Connection() { write_and_finish(far, bytes); }

  FileDescriptor near;
  FileDescriptor far;
};

std::string on_the_wire(Frame frame) {
  Connection connection;
  FrameSocket writer(std::move(connection.far));
  writer.queue(std::move(frame));
  writer.flush();
  std::string bytes(kStrangerFrameLimit, '\0');
  bytes.resize(recv(connection.near.get(), bytes.data(), bytes.size(), 0));
  return bytes;
}

// What is read must come out the same when it is written and read again.
void feed_parsers(const std::string& bytes) {
  if (const absl::StatusOr<Arrival> arrival = decode_arrival({FrameKind::arrival, bytes}); arrival.ok()) {
    EXPECT(arrival->rank >= 0 && arrival->rank < arrival->size && arrival->size <= kMaxWorldSize);
    const Arrival again = VALUE(decode_arrival(encode_arrival(*arrival)));
    EXPECT(again.job == arrival->job && again.token == arrival->token && again.rank == arrival->rank);
    EXPECT_EQ(encode_table({.members = {again.member}}), encode_table({.members = {arrival->member}}));
  }
  if (MemberTable table, again; decode_table(bytes, 2, table)) {
    EXPECT(decode_table(encode_table(table), 2, again));
    EXPECT_EQ(encode_table(again), encode_table(table));
  }
  if (const std::optional<Ticket> ticket = Ticket::parse(bytes)) {
    EXPECT(ticket->port >= 1 && ticket->port <= UINT16_MAX);
  }
  if (const std::optional<TaskCounts> counts = add_up_task_counts(bytes)) EXPECT(counts->tasks >= counts->nodes);
  if (const auto report = LauncherLine("", "token").parse(bytes)) EXPECT(report->rank >= 0 && report->time >= 0);
  EXPECT(first_of_host_list(bytes).size() <= bytes.size());
}

// Whatever a stranger says, it gets no seat, and the meeting fails for nothing but the rank that did not come.
void feed_host(const std::string& bytes) {
  const std::string secret = VALUE(random_secret());
  const Endpoint endpoint = Endpoint::abstract("meshcomm-fuzz-" + secret);
  FileDescriptor listener = listen_at(endpoint);
  const FileDescriptor stranger = connect_to(endpoint, absl::InfiniteFuture());
  write_and_finish(stranger, bytes);
  EXPECT_ERROR(host_meeting(std::move(listener), arrival_of(0, secret), "here"), kDeadlineExceeded, "1 of 2 ranks");
}

void feed_guest(const std::string& bytes) {
  Connection connection(bytes);
  Arrival self = arrival_of(1, "");
  self.interfaces = "lo";  // So that no input makes it listen elsewhere.
  const absl::StatusOr<MemberTable> table = MeetingGuest(std::move(connection.near), self, "here", "node").attend();
  EXPECT(!table.ok() || table->members.size() == 2);
}

void feed_store_client(const std::string& bytes) {
  Connection connection(bytes);
  const absl::StatusOr<std::string> value = TorchStore(std::move(connection.near), "here", absl::Now()).get("key");
  EXPECT(!value.ok() || value->size() <= kStoreValueLimit);
}

}  // namespace

void feed_rendezvous(const std::string& bytes) {
  for (const auto feed : {feed_parsers, feed_host, feed_guest, feed_store_client}) feed(bytes);
}

std::vector<std::string> rendezvous_samples() {
  const Arrival guest = arrival_of(1, "token");
  const std::string table = encode_table({.members = {guest.member, guest.member}, .secret = "secret"});
  const std::string seated = on_the_wire({FrameKind::seated, "node"});
  return {encode_arrival(guest).payload,
          on_the_wire(encode_arrival(guest)),
          table,
          seated + on_the_wire({FrameKind::listen, "127.0.0.1"}) + on_the_wire({FrameKind::table, table}),
          seated + on_the_wire({FrameKind::failure, Encoder().status(absl::AbortedError("why")).take()}),
          Ticket{80, "key", "id", "node", {"127.0.0.1", "::1"}}.text(),
          Encoder().text("token").number(1).number(3).number(1000).take(),
          std::string("\0\2\0\0\0\0\0\0\0ok", 11),
          "2(x3),1",
          "r[2-3]n[01-04,07],m1"};
}

}  // namespace meshcomm::test
