// Exchanges whose messages go in parcels. One thread plays all the members, so that each step's order is certain.
#include <algorithm>
#include <array>

#include "meshcomm/backends/shm/segment.h"
#include "tests/collectives/plain_monitor.h"
#include "tests/collectives/shm_members.h"
#include "tests/support/catch.h"

namespace meshcomm::internal::shm {
namespace {

constexpr int64_t kBytes = 16 << 10;
constexpr CallContext kBriefly{absl::Milliseconds(20)};

class Members {
 public:
  Members() {
    for (int rank = 0; rank < std::ssize(members_); ++rank) members_[rank] = memory_.member(rank, monitor_, false);
  }
  Communicator& operator[](int rank) { return *members_[rank]; }

 private:
  PlainMonitor monitor_;
  ThreadMembers memory_{3, kLine};
  std::array<std::unique_ptr<Communicator>, 3> members_;
};

// A message's number is both its fingerprint and its every byte.
struct Message {
  int peer;
  uint8_t number;
};

struct Exchange {
  Exchange(Message sent, Message awaited) : in(kBytes, std::byte{sent.number}), out(kBytes) {
    ops = {FlatOp{.kind = OpKind::send,
                  .peer = GroupRank(sent.peer),
                  .in = in.data(),
                  .count = kBytes,
                  .fingerprint = sent.number},
           FlatOp{.kind = OpKind::recv,
                  .peer = GroupRank(awaited.peer),
                  .out = out.data(),
                  .count = kBytes,
                  .fingerprint = awaited.number}};
  }
  bool has_arrived() const {
    return std::count(out.begin(), out.end(), static_cast<std::byte>(ops[1].fingerprint)) == kBytes;
  }

  std::vector<std::byte> in, out;
  std::array<FlatOp, 2> ops;
};

// The second to come finds the first one's recv in its note, and need not wait for it to read.
void exchange_ahead_of_reader(Communicator& reader, const Exchange& readers, Communicator& other,
                              const Exchange& others) {
  REQUIRE(!reader.try_run(readers.ops));
  REQUIRE(other.try_run(others.ops));
  CHECK(others.has_arrived());
}

TEST_CASE("a parcel is not written again until its reader has taken it") {
  static_assert(kParcels == 2);
  Members members;
  const Exchange of_one({0, 1}, {0, 2}), of_two({0, 3}, {0, 4});
  exchange_ahead_of_reader(members[1], of_one, members[0], Exchange({1, 2}, {1, 1}));
  exchange_ahead_of_reader(members[2], of_two, members[0], Exchange({2, 4}, {2, 3}));
  CHECK(members[2].run(of_two.ops, kBriefly).ok());
  CHECK(of_two.has_arrived());

  const Exchange next_of_two({0, 5}, {0, 6}), of_zero({2, 6}, {2, 5});
  CHECK(!members[2].try_run(next_of_two.ops));
  CHECK(!members[0].try_run(of_zero.ops));
  CHECK(members[1].run(of_one.ops, kBriefly).ok());
  CHECK(of_one.has_arrived());

  // It goes through the slots instead.
  absl::Status of_reader;
  std::jthread reader([&] { of_reader = members[2].run(next_of_two.ops, {absl::Seconds(60)}); });
  CHECK(members[0].run(of_zero.ops, {absl::Seconds(60)}).ok());
  reader.join();
  CHECK(of_reader.ok());
  CHECK(of_zero.has_arrived());
  CHECK(next_of_two.has_arrived());
}

TEST_CASE("a parcel's send does not end for a recv of another message, or from another member") {
  const Message awaited = GENERATE(Message{0, 9}, Message{2, 2});
  Members members;
  const Exchange of_one({0, 1}, awaited), of_zero({1, 2}, {1, 1});
  CHECK(!members[1].try_run(of_one.ops));
  CHECK(!members[0].try_run(of_zero.ops));
  CHECK(of_zero.has_arrived());
  CHECK(absl::IsDeadlineExceeded(members[0].run(of_zero.ops, kBriefly)));
}

TEST_CASE("round a ring, a parcel's send ends once it is received") {
  Members members;
  const Exchange exchanges[] = {{{1, 1}, {2, 3}}, {{2, 2}, {0, 1}}, {{0, 3}, {1, 2}}};
  for (int rank = 0; rank < 3; ++rank) CHECK(!members[rank].try_run(exchanges[rank].ops));
  for (int rank = 0; rank < 3; ++rank) {
    CHECK(members[rank].run(exchanges[rank].ops, kBriefly).ok());
    CHECK(exchanges[rank].has_arrived());
  }
}

}  // namespace
}  // namespace meshcomm::internal::shm
