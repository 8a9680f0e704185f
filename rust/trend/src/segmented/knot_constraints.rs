//! Where knots may lie: each segment holds `min_distinct_x` distinct x values. As many must have events, and for a
//! binomial non-events, or the segment's best line could be infinitely steep.

use std::ops::RangeInclusive;

use super::data::{Data, InformativeX, Knot};

impl Data {
    /// The earliest cut that may follow `cut`; past the last distinct x if there is none.
    #[inline]
    pub fn find_next_cut(&self, cut: usize, min_distinct_x: usize) -> usize {
        self.informative.iter().fold(cut + min_distinct_x, |earliest, InformativeX { distinct_x, before }| {
            let last_needed =
                before.get(cut).and_then(|&count| distinct_x.get(count as usize + min_distinct_x - 1));
            earliest.max(last_needed.map_or(self.distinct_x.len(), |&x_index| x_index as usize) + 1)
        })
    }

    /// The latest cut that may come before `cut`, which must leave room for a segment.
    #[inline]
    fn find_previous_cut(&self, cut: usize, min_distinct_x: usize) -> usize {
        let first_needed =
            |marked: &InformativeX| marked.distinct_x[marked.before[cut] as usize - min_distinct_x] as usize;
        self.informative.iter().map(first_needed).fold(cut - min_distinct_x, usize::min)
    }

    /// The maximum number of knots that there is room for, counting no further than `enough`.
    pub fn count_feasible_knots(&self, min_distinct_x: usize, enough: usize) -> usize {
        let ends = std::iter::successors(Some(0), |&cut| Some(self.find_next_cut(cut, min_distinct_x)));
        ends.skip(2).take(enough).take_while(|&cut| cut <= self.distinct_x.len()).count()
    }

    /// The cuts open to a lone knot, which there must be room for.
    pub fn get_feasible_cuts(&self, min_distinct_x: usize) -> RangeInclusive<usize> {
        self.find_next_cut(0, min_distinct_x)..=self.find_previous_cut(self.distinct_x.len(), min_distinct_x)
    }

    /// Moves knots as little as the spacing constraint requires, away from the one at `anchor`. There must be
    /// room for them.
    pub fn enforce_spacing(&self, knots: &mut [Knot], anchor: usize, min_distinct_x: usize) {
        let clamp = |knot: &mut Knot, earliest: usize, latest: usize| {
            knot.cut = knot.cut.clamp(earliest, latest);
            knot.location = knot.location.clamp(self.distinct_x[knot.cut - 1], self.distinct_x[knot.cut]);
        };
        // The common case, where the rule already holds, takes one pass.
        let cuts = knots.iter().map(|knot| knot.cut).chain([self.distinct_x.len()]);
        if cuts
            .clone()
            .zip([0].into_iter().chain(cuts))
            .all(|(cut, last)| self.find_next_cut(last, min_distinct_x) <= cut)
        {
            knots.iter_mut().for_each(|knot| clamp(knot, knot.cut, knot.cut));
            return;
        }
        let (count, end) = (knots.len(), self.distinct_x.len());
        let earliest = |index: usize| (0..=index).fold(0, |cut, _| self.find_next_cut(cut, min_distinct_x));
        for index in anchor..count {
            let first = if index == anchor {
                earliest(index)
            } else {
                self.find_next_cut(knots[index - 1].cut, min_distinct_x)
            };
            clamp(
                &mut knots[index],
                first,
                (index..count).fold(end, |cut, _| self.find_previous_cut(cut, min_distinct_x)),
            );
        }
        for index in (0..anchor).rev() {
            let last = self.find_previous_cut(knots[index + 1].cut, min_distinct_x);
            clamp(&mut knots[index], earliest(index), last);
        }
    }

    /// Adds a free knot, and moves its neighbours to satisfy the spacing constraint.
    pub fn insert(&self, knots: &mut Vec<Knot>, cut: usize, min_distinct_x: usize) {
        let index = knots.partition_point(|knot| knot.cut < cut);
        knots.insert(index, self.create_free_knot(cut));
        self.enforce_spacing(knots, index, min_distinct_x);
    }
}
