use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

/// Rows of (gap in x, root weight, response) on a grid with a node at each row.
fn build_grid(rows: &[(f64, f64, f64)], min_spacing: usize) -> (Grid, Vec<CellResponse>, f64) {
    let (mut positions, mut cells, mut response) = (Vec::new(), Vec::new(), Vec::new());
    for &(gap, sqrt_weight, y) in rows {
        let gap = if positions.is_empty() { 0.0 } else { gap };
        let x = positions.last().unwrap_or(&0.0) + gap;
        let mut cell = Cell::default();
        cell.add_row(sqrt_weight, sqrt_weight * gap, 0.0);
        positions.push(x);
        cells.push(cell);
        response.push(CellResponse { one: sqrt_weight * y, x: sqrt_weight * x * y, step: 0.0 });
    }
    let next = (0..rows.len()).map(|node| node + min_spacing).collect();
    let squares = rows.iter().map(|row| row.2 * row.2).sum();
    (Grid::new(&positions, &cells, next, rows.len() - 2), response, squares)
}

fn enumerate_placements(grid: &Grid, count: usize) -> Vec<Vec<usize>> {
    (0..count).fold(vec![vec![]], |shorter, _| {
        let longer = shorter
            .iter()
            .flat_map(|knots| (1..grid.get_node_count()).map(move |node| [knots, &[node][..]].concat()));
        longer.filter(|knots| grid.allows(knots)).collect()
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn search_equals_exhaustive_enumeration(
        rows in prop::collection::vec((0.1..3.0, 0.2..5.0, -2.0..2.0), 6..24),
        min_spacing in 1usize..4,
        count in 1usize..6,
    ) {
        let (grid, response, squares) = build_grid(&rows, min_spacing);
        let (count, control) = (count.min(grid.get_max_knots()), Control::default());
        let mut search = Search::new(&grid, &control);
        search.load(response.into_iter().enumerate(), squares);
        let placements = enumerate_placements(&grid, count);
        let minimum = placements.iter().map(|knots| search.compute_sse(knots)).fold(f64::INFINITY, f64::min);
        let tolerance = 1e-10 * squares;

        prop_assert!((search.minimise_sse(count).unwrap() - minimum).abs() < tolerance);
        let best = search.get_knots().to_vec();
        prop_assert!((search.compute_sse(&best) - minimum).abs() < tolerance);
        prop_assert!((search.minimise_sse_from(&placements[0]).unwrap() - minimum).abs() < tolerance);
        prop_assert!(search.has_cost_below(count, minimum + tolerance).unwrap());
        prop_assert!(!search.has_cost_below(count, minimum - tolerance).unwrap());

        let limit = minimum + 0.03 * squares;
        let near: Vec<_> = placements.iter().filter(|knots| search.compute_sse(knots) < limit).collect();
        for index in 0..count {
            let nodes = || near.iter().map(|knots| knots[index]);
            let expected = (nodes().min().unwrap(), nodes().max().unwrap());
            prop_assert_eq!(search.find_knot_range(&best, index, limit).unwrap(), expected);
        }
    }
}

#[test]
fn stop_request_interrupts_search() {
    let (grid, response, squares) = build_grid(&[(1.0, 1.0, 1.0); 20], 2);
    let control = Control::default();
    let mut search = Search::new(&grid, &control);
    search.load(response.into_iter().enumerate(), squares);
    control.stop();
    assert_eq!(search.minimise_sse(3), Err(Error::Interrupted));
}
