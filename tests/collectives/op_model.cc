#include "tests/collectives/op_model.h"

#include <cstring>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "meshcomm/core/hash.h"
#include "tests/support/tensors.h"

namespace meshcomm::test {
namespace {

using internal::mix;

constexpr uint8_t kUntouched = 0xa5;

template <class Visit>
void with_type(DType dtype, Visit visit) {
  if (dtype == DType::int32) return visit(int32_t{});
  if (dtype == DType::int64) return visit(int64_t{});
  if (dtype == DType::uint8) return visit(uint8_t{});
  if (dtype == DType::float32) return visit(float{});
  EXPECT_EQ(dtype, DType::float64);
  visit(double{});
}

// A view inside a larger tensor, whose other bytes must stay as they are.
struct Buffer {
  Tensor view, storage;
};

class Model {
 public:
  Model(const World& world, const ProcessGroup& group, const Trial& trial)
      : world_(world), group_(group), trial_(trial), size_(group.size()), rank_(group.rank().value()) {}

  void check() {
    const OpKind kind = trial_.kind;
    const bool gathers = kind == OpKind::all_gather || kind == OpKind::gather;
    const bool scatters = kind == OpKind::reduce_scatter || kind == OpKind::scatter;
    const Bytes input = input_of(rank_);
    const Bytes expected = expected_output();
    const bool has_out = (kind != OpKind::reduce && kind != OpKind::gather) || rank_ == root();
    const bool has_in = kind != OpKind::scatter || rank_ == root();
    const bool in_place = kind == OpKind::broadcast ||
                          (trial_.in_place && has_in && has_out && kind != OpKind::all_to_all && kind != OpKind::send);

    Buffer in = make_buffer(std::ssize(input) / row_bytes(), 1);
    Buffer out = make_buffer(std::ssize(expected) / row_bytes(), 2);
    if (in_place && gathers) {
      in = {VALUE(out.view.narrow(0, first_row(rank_), rows(rank_))), out.storage};
    } else if (in_place) {
      out = {scatters ? VALUE(in.view.narrow(0, first_row(rank_), rows(rank_))) : in.view, in.storage};
    }
    set_bytes(in.view, input);

    const std::vector<Op> ops = make_ops(in.view, out.view, has_in, has_out);
    if (trial_.started || ops.size() > 1) {
      EXPECT_OK(VALUE(group_.start(ops)).wait());
    } else {
      EXPECT_OK(group_.run(ops[0]));
    }

    if (has_out) EXPECT_EQ(bytes_of(out.view), expected);
    if (!in_place) EXPECT_EQ(bytes_of(in.view), input);
    const Buffer& written = in_place && !gathers ? in : out;
    set_bytes(written.view, Bytes(written.view.nbytes(), kUntouched));
    EXPECT_EQ(bytes_of(written.storage), Bytes(written.storage.nbytes(), kUntouched));
  }

 private:
  uint64_t draw(int a, int b, int purpose) const { return mix(mix(mix(trial_.seed, a), b), purpose); }
  int root() const { return static_cast<int>(draw(0, 0, 0) % size_); }
  int64_t row_bytes() const { return trial_.columns * size_of(trial_.dtype); }

  // Of the piece that `from` has for `to`. One uneven piece in four is empty, and one is full.
  int64_t rows(int from, int to) const {
    if (!trial_.uneven) return trial_.rows;
    const uint64_t choice = draw(from, to, 1);
    return choice % 4 == 0 ? 0 : choice % 4 == 1 ? trial_.rows : static_cast<int64_t>(choice / 4 % (trial_.rows + 1));
  }
  int64_t rows(int member) const { return rows(member, member); }

  template <class Rows>
  op::Rows list(Rows rows_of) const {
    op::Rows all;
    for (int member = 0; member < size_; ++member) all.push_back(rows_of(member));
    return all;
  }
  op::Rows all_rows() const {
    return list([&](int member) { return rows(member); });
  }
  op::Rows rows_from(int from) const {
    return list([&](int to) { return rows(from, to); });
  }
  static int64_t before(const op::Rows& all, int member) {
    return std::accumulate(all.begin(), all.begin() + member, int64_t{0});
  }
  int64_t first_row(int member) const { return before(all_rows(), member); }

  // What is reduced is 1 or 2, and seldom 2, so that any order of adding or multiplying gives the same.
  Bytes input_of(int member) const {
    const OpKind kind = trial_.kind;
    int64_t count = trial_.rows;
    if (kind == OpKind::all_gather || kind == OpKind::gather || kind == OpKind::send) count = rows(member);
    if (kind == OpKind::reduce_scatter || kind == OpKind::scatter) count = first_row(size_);
    if (kind == OpKind::all_to_all) count = before(rows_from(member), size_);
    Bytes bytes = random_bytes(count * row_bytes(), draw(member, 0, 2));
    if (!is_reduction(kind)) return bytes;
    with_type(trial_.dtype, [&]<class T>(T) {
      for (size_t at = 0; at < bytes.size(); at += sizeof(T)) {
        const T value = bytes[at] % 3 == 0 ? 2 : 1;
        std::memcpy(&bytes[at], &value, sizeof(T));
      }
    });
    return bytes;
  }

  Bytes reduced() const {
    Bytes result = input_of(0);
    with_type(trial_.dtype, [&]<class T>(T) {
      auto* const totals = reinterpret_cast<T*>(result.data());
      const size_t count = result.size() / sizeof(T);
      for (int member = 1; member < size_; ++member) {
        const Bytes input = input_of(member);
        for (size_t at = 0; at < count; ++at) {
          const T a = totals[at];
          const T b = reinterpret_cast<const T*>(input.data())[at];
          const T by_op[] = {T(a + b), T(a * b), std::min(a, b), std::max(a, b), T(a + b)};
          totals[at] = by_op[static_cast<int>(trial_.reduce)];
        }
      }
      for (size_t at = 0; trial_.reduce == ReduceOp::avg && at < count; ++at) totals[at] /= size_;
    });
    return result;
  }

  Bytes expected_output() const {
    Bytes result;
    const auto append = [&](const Bytes& source, int64_t first, int64_t count) {
      result.insert(result.end(), source.begin() + first * row_bytes(), source.begin() + (first + count) * row_bytes());
    };
    switch (trial_.kind) {
      case OpKind::broadcast:
        return input_of(root());
      case OpKind::send:
        return input_of(previous());
      case OpKind::all_reduce:
      case OpKind::reduce:
        return reduced();
      case OpKind::reduce_scatter:
      case OpKind::scatter:
        append(trial_.kind == OpKind::scatter ? input_of(root()) : reduced(), first_row(rank_), rows(rank_));
        return result;
      case OpKind::all_to_all:
        for (int from = 0; from < size_; ++from) {
          append(input_of(from), before(rows_from(from), rank_), rows(from, rank_));
        }
        return result;
      default:
        for (int from = 0; from < size_; ++from) append(input_of(from), 0, rows(from));
        return result;
    }
  }

  int previous() const { return (rank_ + size_ - 1) % size_; }

  // Each rank picks for itself which kind of rank to name a member by.
  Rank name(int member) const {
    return draw(rank_, member, 3) % 2 == 0 ? Rank(GroupRank(member)) : Rank(group_.members()[member]);
  }

  std::vector<Op> make_ops(const Tensor& in, const Tensor& out, bool has_in, bool has_out) const {
    const op::Rows uneven = trial_.uneven ? all_rows() : op::Rows();
    const std::optional<Tensor> roots_out = has_out ? std::optional(out) : std::nullopt;
    switch (trial_.kind) {
      case OpKind::broadcast:
        return {op::Broadcast{in, name(root())}};
      case OpKind::all_reduce:
        return {op::AllReduce{in, out, trial_.reduce}};
      case OpKind::reduce:
        return {op::Reduce{in, roots_out, name(root()), trial_.reduce}};
      case OpKind::all_gather:
        return {op::AllGather{in, out, uneven}};
      case OpKind::reduce_scatter:
        return {op::ReduceScatter{in, out, trial_.reduce, uneven}};
      case OpKind::gather:
        return {op::Gather{in, roots_out, name(root()), uneven}};
      case OpKind::scatter:
        return {op::Scatter{has_in ? std::optional(in) : std::nullopt, out, name(root()), uneven}};
      case OpKind::all_to_all:
        if (!trial_.uneven) return {op::AllToAll{in, out}};
        return {op::AllToAll{in, out, rows_from(rank_), list([&](int from) { return rows(from, rank_); })}};
      default:
        return {op::Send{in, name((rank_ + 1) % size_)}, op::Recv{out, name(previous())}};
    }
  }

  Buffer make_buffer(int64_t count, int which) const {
    const bool shared =
        trial_.memory == Memory::mixed ? draw(rank_, which, 4) % 3 != 0 : trial_.memory == Memory::world;
    const Strides strides = trial_.strides == Strides::mixed ? Strides(draw(rank_, which, 5) % 3) : trial_.strides;
    const int64_t columns = trial_.columns;
    Shape shape = {count + 2, columns + (strides == Strides::narrowed ? 3 : 0)};
    if (strides == Strides::transposed) std::swap(shape[0], shape[1]);
    const Tensor storage =
        VALUE(shared ? world_.empty(shape, trial_.dtype) : Tensor::empty(shape, trial_.dtype, world_.device()));
    set_bytes(storage, Bytes(storage.nbytes(), kUntouched));
    const Tensor upright = strides == Strides::transposed ? VALUE(storage.transpose(0, 1)) : storage;
    return {VALUE(VALUE(upright.narrow(0, 1, count)).narrow(1, strides == Strides::narrowed ? 1 : 0, columns)),
            storage};
  }

  const World& world_;
  const ProcessGroup& group_;
  const Trial& trial_;
  const int size_, rank_;
};

}  // namespace

void check_trial(const World& world, const ProcessGroup& group, const Trial& trial) {
  const Context context(absl::StrCat(name_of(trial.kind), " of ", to_string(trial.dtype), "[", trial.rows, ",",
                                     trial.columns, "] ", to_string(trial.reduce), ", memory ",
                                     static_cast<int>(trial.memory), ", strides ", static_cast<int>(trial.strides),
                                     trial.uneven ? ", uneven" : "", trial.in_place ? ", in place" : "",
                                     trial.started ? ", started" : "", ", seed ", trial.seed));
  Model(world, group, trial).check();
}

Trial random_trial(std::mt19937_64& random) {
  constexpr DType kReducible[] = {DType::int32, DType::int64, DType::uint8, DType::float32, DType::float64};
  Trial trial;
  trial.kind = kDataOps[random() % std::size(kDataOps)];
  trial.rows = static_cast<int64_t>(random() % (uint64_t{2} << random() % 12));
  trial.columns = static_cast<int64_t>(1 + random() % 9);
  trial.dtype = is_reduction(trial.kind) ? kReducible[random() % std::size(kReducible)]
                                         : kAllDTypes[random() % std::size(kAllDTypes)];
  trial.reduce = static_cast<ReduceOp>(random() % 5);
  trial.memory = static_cast<Memory>(random() % 3);
  trial.strides = random() % 2 == 0 ? Strides::row_major : static_cast<Strides>(random() % 4);
  trial.uneven = random() % 2 == 0;
  trial.in_place = random() % 3 == 0;
  trial.started = random() % 3 == 0;
  trial.seed = random();
  return trial;
}

}  // namespace meshcomm::test
