// The CPU's copy loops, on each instruction set that this machine has.
#include "meshcomm/core/bulk_copy.h"

#include <algorithm>
#include <set>

#include "meshcomm/core/few_bytes.h"
#include "meshcomm/core/prefetch.h"
#include "meshcomm/core/strands.h"
#include "tests/core/kernel_checks.h"

namespace meshcomm::test {
namespace {

TEST_CASE("short rows are copied exactly, and nothing between them is touched") {
  const absl::Cleanup restore = [traits = internal::memory_traits] { internal::memory_traits = traits; };
  internal::memory_traits.gains_from_wide_rows = GENERATE(false, true);
  on_each_target([] {
    Bytes source = random_bytes(3300, 1);
    for (int64_t row = internal::kShortestRowBytes; row <= internal::kLongestShortRowBytes;
         row += row < 200 ? 1 : 103) {
      const internal::CopyAxis rows{3, row + row % 5, row + 7};
      Bytes target(3300), expected(3300);
      internal::copy_short_rows(raw(target) + row % 37, raw(source) + 3, row, rows);
      for (int index = 0; index < rows.length; ++index) {
        std::copy_n(&source[3 + index * rows.from_stride], row, &expected[row % 37 + index * rows.to_stride]);
      }
      EXPECT_EQ(target, expected);
    }
  });
}

TEST_CASE("any number of short rows is streamed exactly, in strands or in one run") {
  const absl::Cleanup restore = [traits = internal::memory_traits] { internal::memory_traits = traits; };
  internal::memory_traits.gains_from_wide_rows = GENERATE(false, true);
  const int64_t row = GENERATE(64, 260, 1000), gap = GENERATE(0, 70);
  on_each_target([&] {
    for (int64_t length = 0; length < 42; ++length) {
      const internal::CopyAxis rows{length, row + gap, row + 7};
      Bytes source = random_bytes(length * rows.from_stride + 3, 1);
      Bytes target(length * (rows.to_stride + 1) + 1), expected = target;
      internal::stream_short_rows(raw(target) + length, raw(source) + 3, row, rows);
      internal::fence_streams();
      for (int64_t index = 0; index < length; ++index) {
        std::copy_n(&source[3 + index * rows.from_stride], row, &expected[length + index * rows.to_stride]);
      }
      EXPECT(target == expected);
    }
  });
}

TEST_CASE("any few bytes are copied exactly, to each of several targets") {
  for (int64_t length = 0; length <= internal::kFewBytes; ++length) {
    Bytes source = random_bytes(length, 1);
    Bytes target(200), expected(200);
    internal::with_few_bytes(raw(source), length, [&](auto write) {
      for (const int offset : {3, 100}) write(raw(target) + offset);
    });
    for (const int offset : {3, 100}) std::copy_n(source.begin(), length, expected.begin() + offset);
    EXPECT_EQ(target, expected);
  }
}

TEST_CASE("a streaming copy is exact at every alignment") {
  on_each_target([] {
    Bytes source = random_bytes(600, 1);
    for (int offset = 0; offset < 130; ++offset) {
      for (const int length : {0, 1, 63, 64, 129, 400}) {
        Bytes target(600), expected(600);
        internal::stream_bytes(raw(target) + offset, raw(source) + 3, length);
        std::copy_n(source.begin() + 3, length, expected.begin() + offset);
        EXPECT_EQ(target, expected);
      }
    }
  });
}

TEST_CASE("a buffer is emptied exactly, and then only the first byte of each of its lines has changed") {
  on_each_target([] {
    Bytes original = random_bytes(1000, 1);
    for (uint8_t& byte : original) byte |= 1;
    for (int offset = 0; offset < 64; ++offset) {
      for (const int length : {0, 1, 64, 65, 255, 256, 319, 320, 777}) {
        Bytes buffer = original, dirtied = original, target(1000), expected(1000);
        internal::empty_and_dirty(raw(target) + offset, raw(buffer), length, offset % 2 == 1);
        std::copy_n(original.begin(), length, expected.begin() + offset);
        for (int at = 0; at < length; at += internal::kLine) dirtied[at] = 0;
        EXPECT_EQ(target, expected);
        EXPECT_EQ(buffer, dirtied);
      }
    }
  });
}

TEST_CASE("the places at which a string copy stalls are those just after the source's in a page") {
  Bytes memory(size_t{4} * 4096);
  const std::byte* const from = raw(memory) + 4096 + 100;
  for (const int page : {-4096, 0, 4096}) {
    for (const int lead : {1, 4, 16, 31}) EXPECT(internal::stalls_string_copy(from + page + lead, from));
    for (const int lead : {-16, -1, 0, 32, 2064}) EXPECT(!internal::stalls_string_copy(from + page + lead, from));
  }
}

TEST_CASE("a long copy is exact wherever in a page its target lies beside its source") {
  in_each_way([] {
    constexpr int64_t kPlain = internal::kLongestPlainMemcpyBytes, kApart = 160 << 10;
    const Bytes original = random_bytes(2 * kApart, 1);
    for (const int64_t length : {kPlain, kPlain + 1, int64_t{4100}, kApart / 2 + 5, kApart - 4099}) {
      for (const int lead : {-1, 0, 1, 16, 31, 32}) {
        Bytes memory = original, expected = original;
        internal::copy_bytes(raw(memory) + kApart + 3 + lead, raw(memory) + 3, length);
        std::copy_n(original.begin() + 3, length, expected.begin() + kApart + 3 + lead);
        EXPECT(memory == expected);
      }
    }
  });
}

TEMPLATE_TEST_CASE_SIG("strands cover each byte once", "", ((int64_t kTurn), kTurn), 256, 512, 1024) {
  with_and_without_strands([] {
    for (int64_t bytes = 0; bytes < 8 * internal::kStrandsFromBytes; bytes += 1 + bytes / 50) {
      for (const int64_t longest : {kTurn, internal::kLongestStrandTurnBytes, bytes}) {
        std::vector<std::pair<int64_t, int64_t>> stretches;
        internal::in_strands<kTurn>(bytes, longest,
                                    [&](int64_t at, int64_t length) { stretches.emplace_back(at, length); });
        EXPECT_EQ(std::is_sorted(stretches.begin(), stretches.end()),
                  bytes < internal::kStrandsFromBytes || !internal::memory_traits.gains_from_strands);
        std::sort(stretches.begin(), stretches.end());
        int64_t covered = 0;
        for (const auto& [at, length] : stretches) {
          EXPECT(length <= longest);
          EXPECT_EQ(at, std::exchange(covered, covered + length));
        }
        EXPECT_EQ(covered, bytes);
      }
    }
  });
}

TEMPLATE_TEST_CASE_SIG("prefetched strands fetch nearly every turn before it comes, and nothing beyond their range", "",
                       ((int64_t kTurn), kTurn), 256, 512, 1024) {
  const bool prefetches = GENERATE(false, true);
  with_and_without_strands([&] {
    for (int64_t bytes = 0; bytes < 8 * internal::kStrandsFromBytes; bytes += 1 + bytes / 10) {
      std::set<int64_t> fetched;
      int64_t visited = 0, unfetched = 0;
      internal::in_prefetched_strands<kTurn>(
          bytes, bytes, prefetches,
          [&](int64_t at, int64_t length) {
            EXPECT(at >= 0 && at + length <= bytes);
            EXPECT(fetched.insert(at).second);
          },
          [&](int64_t at, int64_t length) {
            visited += length;
            if (!fetched.contains(at)) unfetched += length;
          });
      EXPECT_EQ(visited, bytes);
      // Only the start of each of the four strands, and a last short turn.
      EXPECT(prefetches ? unfetched < 5 * internal::kLongestStrandTurnBytes : fetched.empty());
    }
  });
}

TEST_CASE("copies in strands, through a buffer and to several targets are exact, whatever the alignment of each") {
  const absl::Cleanup restore = [traits = internal::memory_traits] { internal::memory_traits = traits; };
  internal::memory_traits.gains_from_joined_copies = GENERATE(false, true);
  in_each_way([] {
    constexpr int64_t kLong = internal::kStrandsFromBytes, kRoom = 3 * kLong;
    const Bytes original = random_bytes(kRoom, 1);
    Bytes source = original, earlier = random_bytes(kRoom, 2);
    for (const int64_t length : {int64_t{0}, int64_t{1}, int64_t{64}, int64_t{127}, int64_t{128}, int64_t{1100},
                                 internal::kPrefetchedTurnsFromBytes + 65, kLong - 1, kLong + 64, 2 * kLong + 191}) {
      const int64_t room = length + 2 * internal::kLongestStrandTurnBytes;
      for (int offset = 0; offset < 64; offset += 7) {
        const auto expect_copied = [&](const Bytes& target, int at) {
          Bytes expected(room);
          std::copy_n(original.begin() + 3, length, expected.begin() + at);
          EXPECT(target == expected);
        };
        for (const auto copy : {internal::copy_in_strands, internal::copy_cold, internal::stream_bytes}) {
          Bytes stored(room);
          copy(raw(stored) + offset, raw(source) + 3, length);
          expect_copied(stored, offset);
        }
        for (const auto& [streaming, caches_kept] : {std::pair{false, false}, {true, false}, {true, true}}) {
          for (const bool keeps : {false, true}) {
            Bytes emptied(room), buffer(room), kept(room);
            std::copy_n(earlier.begin(), length, buffer.begin());
            const Bytes expected = buffer;
            internal::Refill refill{raw(emptied) + offset, raw(buffer), raw(source) + 3};
            refill.kept = keeps ? raw(kept) + 64 - offset : nullptr;
            refill.caches_kept = caches_kept;
            internal::empty_and_refill(refill, length, streaming);
            std::rotate(emptied.begin(), emptied.begin() + offset, emptied.end());
            EXPECT(emptied == expected);
            expect_copied(buffer, 0);
            if (keeps) expect_copied(kept, 64 - offset);
          }
          Bytes emptied(room), buffer(room), kept(room);
          internal::empty_and_refill(
              {raw(emptied), raw(buffer), raw(earlier), raw(kept) + offset, raw(source) + 3, caches_kept}, length,
              streaming);
          expect_copied(kept, offset);
          EXPECT(std::equal(earlier.begin(), earlier.begin() + length, buffer.begin()));
        }
        for (const int streams : {0, 1, 3}) {
          Bytes first(room), second(room);
          internal::copy_to_each({{raw(first) + offset, streams > 0},
                                  {raw(source) + 3, streams > 1},
                                  {raw(second) + 64 - offset, streams > 2}},
                                 raw(source) + 3, length);
          expect_copied(first, offset);
          expect_copied(second, 64 - offset);
          EXPECT(source == original);
        }
        for (const int in_place : {-1, 0, 1}) {
          Bytes first(room), second(room);
          internal::copy_to_each({{in_place == 0 ? raw(source) + 3 : raw(first) + offset, false},
                                  {in_place == 1 ? raw(source) + 3 : raw(second) + 64 - offset, false}},
                                 raw(source) + 3, length);
          if (in_place != 0) expect_copied(first, offset);
          if (in_place != 1) expect_copied(second, 64 - offset);
          EXPECT(source == original);
        }
      }
    }
  });
}

}  // namespace
}  // namespace meshcomm::test
