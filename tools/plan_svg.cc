#include "meshcomm/tools/plan_svg.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"

namespace meshcomm::internal {
namespace {

// In pixels. The font is monospaced, so that the width of a text is known.
constexpr double kCharWidth = 8.5, kLine = 22, kMargin = 24, kPanelSide = 280, kArrowRoom = 64;
constexpr char kInk[] = R"(fill="#1f2430")";
constexpr char kFaint[] = R"(fill="#5b6270")";
constexpr char kBold[] = R"(fill="#1f2430" font-weight="bold")";

double width_of(const std::string& text) { return kCharWidth * static_cast<double>(text.size()); }

// `y` is the middle of the line.
std::string text_at(double x, double y, const std::string& text, const char* style, const char* anchor = "start") {
  return absl::StrFormat("<text x=\"%.0f\" y=\"%.0f\" text-anchor=\"%s\" %s>%s</text>\n", x, y + 5, anchor, style,
                         absl::StrReplaceAll(text, {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}}));
}

std::string rectangle(double x, double y, double width, double height, const char* colour) {
  return absl::StrFormat("<rect x=\"%.1f\" y=\"%.1f\" width=\"%.1f\" height=\"%.1f\" rx=\"3\" fill=\"%s\"/>\n", x, y,
                         width, height, colour);
}

const char* colour_of(int rank) {
  constexpr const char* kColours[] = {"#a9cdf0", "#fbc99a", "#b4dfae", "#f5b1b5", "#cfbfea", "#f3e49b",
                                      "#a5e0dc", "#e9bfdc", "#d9c7ae", "#cfd4db", "#d5e69c"};
  return kColours[rank % std::size(kColours)];
}

// A panel's measures. Its blocks are all of one size, so that the smallest has room for its label.
struct Frame {
  explicit Frame(const PlanPicture::Panel& panel) {
    const Ownership& table = panel.ownership;
    const auto last_edge = [](const Ownership::Axis& axis) {
      return axis.dim < 0 ? "" : absl::StrCat(axis.edges.back());
    };
    const size_t columns = table.across.blocks();
    double label_width = width_of(last_edge(table.across));
    for (size_t block = 0; block < table.holders.size(); ++block) {
      label_width = std::max(label_width, width_of(table.label(block / columns, block % columns)));
    }
    indent = width_of(last_edge(table.down)) + 8;
    block_width = std::max(label_width + 14, kPanelSide / columns);
    block_height = std::max(kLine + 2, kPanelSide / table.down.blocks());
    width = std::max({indent + block_width * columns + width_of(last_edge(table.across)) / 2, width_of(panel.heading),
                      width_of(table.axes_text())});
    height = kHeadHeight + block_height * table.down.blocks();
  }

  static constexpr double kHeadHeight = 3 * kLine;
  double indent, block_width, block_height, width, height;
};

std::string draw_panel(const PlanPicture::Panel& panel, const Frame& frame, double x, double y) {
  const Ownership& table = panel.ownership;
  const auto left_of = [&](size_t column) { return x + frame.indent + frame.block_width * column; };
  const auto top_of = [&](size_t row) { return y + Frame::kHeadHeight + frame.block_height * row; };
  std::string svg =
      text_at(x, y + kLine / 2, panel.heading, kBold) + text_at(x, y + kLine * 1.4, table.axes_text(), kFaint);
  for (size_t column = 0; column < table.across.edges.size(); ++column) {
    svg += text_at(left_of(column), top_of(0) - 12, absl::StrCat(table.across.edges[column]), kFaint, "middle");
  }
  for (size_t row = 0; row < table.down.edges.size(); ++row) {
    svg += text_at(left_of(0) - 8, top_of(row), absl::StrCat(table.down.edges[row]), kFaint, "end");
  }
  for (size_t block = 0; block < table.holders.size(); ++block) {
    const size_t row = block / table.across.blocks();
    const size_t column = block % table.across.blocks();
    svg += rectangle(left_of(column) + 1, top_of(row) + 1, frame.block_width - 2, frame.block_height - 2,
                     colour_of(table.holders[block].front()));
    svg += text_at(left_of(column) + frame.block_width / 2, top_of(row) + frame.block_height / 2,
                   table.label(row, column), kInk, "middle");
  }
  return svg;
}

std::string draw_bars(const std::vector<PlanPicture::Bar>& bars, double y, double width) {
  double name_width = 0;
  double value_width = 0;
  double most = 1;
  for (const PlanPicture::Bar& bar : bars) {
    name_width = std::max(name_width, width_of(bar.name) + 12);
    value_width = std::max(value_width, width_of(bar.bytes_text) + 8);
    most = std::max(most, bar.bytes);
  }
  std::string svg = text_at(kMargin, y + kLine / 2, "Bytes received, over all ranks", kBold);
  for (const PlanPicture::Bar& bar : bars) {
    y += kLine + 2;
    const double length = (width - name_width - value_width) * bar.bytes / most;
    svg += text_at(kMargin, y + kLine / 2, bar.name, kInk);
    svg += rectangle(kMargin + name_width, y + 3, length, kLine - 6, &bar == bars.data() ? "#3b78c3" : "#b3b9c4");
    svg += text_at(kMargin + name_width + length + 8, y + kLine / 2, bar.bytes_text, kInk);
  }
  return svg;
}

}  // namespace

std::string to_svg(const PlanPicture& picture) {
  const Frame before(picture.panels[0]);
  const Frame after(picture.panels[1]);
  const double panels_top = kMargin + kLine * 1.5;
  const double bars_top = panels_top + std::max(before.height, after.height) + kLine;
  const double width = std::max(before.width + kArrowRoom + after.width, width_of(picture.title));
  const double height = bars_top + (kLine + 2) * static_cast<double>(picture.bars.size() + 1);
  return absl::StrCat(
      absl::StrFormat("<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"%1$.0f\" height=\"%2$.0f\" viewBox=\"0 0 "
                      "%1$.0f %2$.0f\" font-family=\"monospace\" font-size=\"14\">\n",
                      width + 2 * kMargin, height + kMargin),
      "<rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n",
      text_at(kMargin, kMargin + kLine / 4, picture.title, kInk),
      draw_panel(picture.panels[0], before, kMargin, panels_top),
      absl::StrFormat(
          "<path d=\"M%.0f %.0fh28m-9 -9l9 9l-9 9\" fill=\"none\" stroke=\"#5b6270\" stroke-width=\"2\"/>\n",
          kMargin + before.width + 12, panels_top + Frame::kHeadHeight + kPanelSide / 2),
      draw_panel(picture.panels[1], after, kMargin + before.width + kArrowRoom, panels_top),
      draw_bars(picture.bars, bars_top, width), "</svg>\n");
}

}  // namespace meshcomm::internal
