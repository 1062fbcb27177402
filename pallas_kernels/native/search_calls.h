// The calls of pallas_kernels/split_search and level_search, and the arguments of the gain.
#pragma once

#include <array>
#include <deque>
#include <vector>

#include "calls.h"
#include "level_search.h"

namespace hessboost {

constexpr Index kWindow = 256;

// `form` has the outputs, whether there are monotone constraints and counts, and then the widths of the limbs.
inline Formula ReadFormula(const Ints<1>& form, Index pairs) {
  Check(Size(form, 0) >= 3, "form is too short");
  const int32_t* entries = form.typed_data();
  Formula formula{entries[0], {entries + 3, entries + Size(form, 0)}, entries[1] != 0, entries[2] != 0};
  Check(formula.outputs > 0 && formula.pairs() == pairs, "there must be a pair of values for each limb and output");
  Check(formula.outputs == 1 || !formula.monotone, "monotone constraints need a single output");
  Index bits = 0;
  for (const int32_t width : formula.widths) Check(width > 0 && (bits += width) <= 23, "the limbs are too wide");
  return formula;
}

// The first `count` of its ten fields.
inline Limits ReadLimits(const float* numbers, Index count) {
  std::array<float, 10> all{};
  std::copy_n(numbers, count, all.begin());
  return {all[0], all[1], all[2], all[3], all[4], all[5], all[6], all[7], all[8], all[9]};
}

// The arguments that the two searches share. It does the subtraction.
class Children {
 public:
  Children(const Ints<6>& histograms, const Ints<3>& siblings, const Floats<4>& constraints, Index columns,
           const Ints<1>& form, Out<Ints<6>>& result)
      : members(Size(histograms, 0)),
        width(Size(siblings, 1)),
        formula(ReadFormula(form, Size(histograms, 2))),
        slots_(Size(histograms, 1)),
        windows_(Size(histograms, 4)),
        columns_(columns),
        numbers_(Size(constraints, 3) == 10 ? 10 : 7),
        siblings_(siblings.typed_data()),
        constraints_(constraints.typed_data()),
        sums_(result->typed_data()) {
    const Shapes shape{members, std::max<Index>(slots_, 1), formula.pairs(), kWindow, std::max(windows_, columns), 2};
    CheckShape("histograms", histograms, shape);
    CheckShape("pairs", siblings, {members, width, 3});
    CheckShape("constraints", constraints, {members, width, 2, numbers_});
    StartFrom("the result", histograms, result);
    for (Index place = 0; place < members * width; ++place) {
      if (!IsLive(place)) continue;
      const int32_t* own = siblings_ + 3 * place;
      Check(own[0] < slots_ && own[1] >= 0 && own[1] < slots_, "there is no such slot");
      int32_t* larger = Slot(place / width, own[1]);
      std::transform(larger, Slot(place / width, own[1] + 1), Slot(place / width, own[0]), larger,
                     std::minus<uint32_t>());
    }
  }

  // A place counts the pairs of all members.
  bool IsLive(Index place) const { return siblings_[3 * place] >= 0; }
  Limits LimitsOf(Index place, Index side) const {
    return ReadLimits(constraints_ + numbers_ * (2 * place + side), numbers_);
  }
  // [pairs, columns, 256].
  Scratch<Cell> Cells(Index place, Index side) const {
    return SlotCells(place / width, siblings_[3 * place + (side == siblings_[3 * place + 2] ? 0 : 1)]);
  }
  Scratch<Cell> LastCells(Index member) const { return SlotCells(member, slots_ - 1); }

  const Index members, width;
  const Formula formula;

 private:
  using Shapes = std::vector<Index>;

  int32_t* Slot(Index member, Index slot) const {
    return sums_ + (member * slots_ + slot) * formula.pairs() * kWindow * windows_ * 2;
  }
  Scratch<Cell> SlotCells(Index member, Index slot) const {
    Scratch<Cell> cells(formula.pairs(), columns_ * kWindow);
    for (Index pair = 0; pair < formula.pairs(); ++pair) {
      const int32_t* sums = Slot(member, slot) + pair * kWindow * windows_ * 2;
      for (Index column = 0; column < columns_; ++column) {
        Cell* own = &cells[(pair * columns_ + column) * kWindow];
        for (Index bin = 0; bin < kWindow; ++bin) {
          own[bin] = Join(sums[2 * (bin * windows_ + column)], sums[2 * (bin * windows_ + column) + 1]);
        }
      }
    }
    return cells;
  }

  Index slots_, windows_, columns_, numbers_;
  const int32_t* siblings_;
  const float* constraints_;
  int32_t* sums_;
};

inline void Search(Team& team, Ints<6> histograms, Ints<3> siblings, Floats<4> constraints, Floats<1> signs,
                   Ints<1> form, Ints<4> only, Out<Ints<6>> result, Out<Floats<4>> gains, Out<Ints<4>> cuts) {
  const Index columns = Size(signs, 0);
  const Children children(histograms, siblings, constraints, columns, form, result);
  const bool is_extra = only.element_count() > 0;
  CheckShape("only", only, {children.members, children.width, 2, is_extra ? columns : 0});
  CheckShape("gain", *gains, {children.members, children.width, 2, columns});
  CheckShape("cut", *cuts, {children.members, children.width, 2, columns});
  std::fill_n(gains->typed_data(), gains->element_count(), kNoGain);
  std::fill_n(cuts->typed_data(), cuts->element_count(), 0);
  team.Run(2 * children.members * children.width, [&](Index node) {
    if (!children.IsLive(node / 2)) return;
    const Scratch<Cell> cells = children.Cells(node / 2, node % 2);
    for (Index column = 0, at = node * columns; column < columns; ++column, ++at) {
      const Sums own{&cells[column * kWindow], columns * kWindow};
      const std::vector<Cell> total = Total(own, kWindow, children.formula.pairs());
      const float sign = signs.typed_data()[column];
      CutSearch search(children.formula, children.LimitsOf(node / 2, node % 2), total.data());
      is_extra ? search.AddOne(0, own, kWindow, sign, only.typed_data()[at]) : search.Add(0, own, kWindow, sign);
      const Split best = search.Best();
      gains->typed_data()[at] = best.gain;
      cuts->typed_data()[at] = best.cut;
    }
  });
}

inline void SearchLevel(Team& team, Ints<6> histograms, Ints<3> siblings, Floats<4> constraints, Floats<1> signs,
                        Ints<1> form, Floats<3> bonus, Out<Ints<6>> result, Out<Floats<2>> gains, Out<Ints<2>> cuts) {
  const Index columns = Size(signs, 0), stride = columns * kWindow;
  const Children children(histograms, siblings, constraints, columns, form, result);
  const Index pairs = children.formula.pairs();
  CheckShape("bonus", bonus, {children.members, kWindow, columns});
  CheckShape("gain", *gains, {children.members, columns});
  CheckShape("cut", *cuts, {children.members, columns});
  std::fill_n(gains->typed_data(), gains->element_count(), kNoGain);
  std::fill_n(cuts->typed_data(), cuts->element_count(), 0);
  for (Index member = 0; columns > 0 && member < children.members; ++member) {
    const Scratch<Cell> whole = children.LastCells(member);
    std::transform(whole.data(), whole.data() + pairs * stride, whole.data(), std::negate<>());
    Level level{children.formula, {}, {whole.data(), stride}};
    std::deque<Scratch<Cell>> cells;
    std::deque<std::vector<Cell>> totals;
    for (Index node = 2 * member * children.width; node < 2 * (member + 1) * children.width; ++node) {
      if (!children.IsLive(node / 2)) continue;
      const Sums own{cells.emplace_back(children.Cells(node / 2, node % 2)).data(), stride};
      const Cell* total = totals.emplace_back(Total(own, kWindow, pairs)).data();
      level.nodes.push_back({children.LimitsOf(node / 2, node % 2), total, own});
    }
    const Index slices = std::min(team.size(), columns);
    team.Run(slices, [&](Index slice) {
      LevelCuts search(level);
      for (Range own = Range{0, columns}.Part(slice, slices); own.begin < own.end; ++own.begin) {
        const Range bins{own.begin * kWindow, (own.begin + 1) * kWindow};
        search.Add(static_cast<int32_t>(own.begin), bins, {0, kWindow}, signs.typed_data()[own.begin]);
      }
      const auto read = [&](Index column, Range bins, float* extras) {
        for (Index bin = bins.begin; bin < bins.end; ++bin) *extras++ = At(bonus, member)[bin * columns + column];
      };
      search.ForEachBest(read, [&](const Split& best) {
        At(*gains, member)[best.feature] = best.gain;
        At(*cuts, member)[best.feature] = best.cut;
      });
    });
  }
}

}  // namespace hessboost
