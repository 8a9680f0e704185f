//! Cells of rows that share their covariates' values, so that X'WX is weights summed into small tables.
//!
//! A key gives each row a code. The rows are summed once into the cells of a few wide sets of keys, and
//! narrower sets are summed from those. Nothing is rounded (compare Li and Wood 2020).

use std::collections::HashMap;
use std::sync::Arc;

use epiknot_numerics::{Control, Result};

const MAX_CELLS: usize = 1 << 16;
const MAX_LOOKUP_SIZE: usize = 1 << 22;

/// Codes for the first rows of the data; later rows count as code 0.
#[derive(Clone)]
pub struct Key {
    pub codes: Arc<[u32]>,
    pub count: usize,
}

/// Items numbered by cell, with the cells in order of first appearance.
#[derive(Clone)]
pub struct Partition {
    pub cell_of: Vec<u32>,
    pub first: Vec<u32>,
}

impl Partition {
    fn with_one_cell(items: usize) -> Self {
        Self { cell_of: vec![0; items], first: vec![0] }
    }

    /// Splits the cells by `codes`, unless that makes more than `limit`.
    fn split(&self, codes: &[u32], count: usize, limit: usize) -> Option<Self> {
        let pair_count = self.first.len() * count;
        let mut lookup = vec![0u32; if pair_count <= MAX_LOOKUP_SIZE { pair_count } else { 0 }];
        let mut hashed = HashMap::new();
        let (mut cell_of, mut first) = (Vec::with_capacity(self.cell_of.len()), Vec::new());
        for (item, &cell) in self.cell_of.iter().enumerate() {
            let pair = cell as usize * count + codes.get(item).map_or(0, |&code| code as usize);
            let slot = lookup.get_mut(pair).unwrap_or_else(|| hashed.entry(pair).or_insert(0));
            if *slot == 0 {
                if first.len() == limit {
                    return None;
                }
                first.push(item as u32);
                *slot = first.len() as u32;
            }
            cell_of.push(*slot - 1);
        }
        Some(Self { cell_of, first })
    }
}

/// The distinct combinations of some keys.
pub struct Cells {
    keys: Vec<usize>,
    /// The cells that these are summed from; the rows if absent.
    pub parent: Option<usize>,
    /// For each row, or for each of the parent's cells.
    pub cell_of: Vec<u32>,
    pub first_row: Vec<u32>,
    codes: Vec<Vec<u32>>,
}

impl Cells {
    fn new(
        all_keys: &[Key],
        keys: Vec<usize>,
        parent: Option<usize>,
        cell_of: Vec<u32>,
        first_row: Vec<u32>,
    ) -> Self {
        let code = |key: usize, row: u32| all_keys[key].codes.get(row as usize).copied().unwrap_or(0);
        let codes = keys.iter().map(|&key| first_row.iter().map(|&row| code(key, row)).collect()).collect();
        Self { keys, parent, cell_of, first_row, codes }
    }

    pub fn contains_key(&self, key: usize) -> bool {
        self.keys.contains(&key)
    }

    /// A key's code in each cell.
    pub fn get_codes(&self, key: usize) -> &[u32] {
        &self.codes
            [self.keys.iter().position(|&candidate| candidate == key).expect("the cells hold this key")]
    }

    /// The number of cells that the first `rows` rows reach.
    pub fn count_cells_within(&self, rows: usize) -> usize {
        self.first_row.partition_point(|&row| (row as usize) < rows)
    }
}

/// Key 0 is the constant, which every set of cells holds.
pub struct GroupingPlan {
    pub keys: Vec<Key>,
    /// Keys that are few-valued even when taken together, with cells of rows.
    pub groups: Vec<Cells>,
    /// Parents come before their children.
    pub tables: Vec<Cells>,
    rows: usize,
    limit: usize,
    rejected_pairs: Vec<[usize; 2]>,
}

impl GroupingPlan {
    pub fn new(keys: Vec<Key>, rows: usize, control: &Control) -> Result<Self> {
        let limit = (rows / 4).clamp(1, MAX_CELLS);
        let group_limit = (limit / 2).isqrt();
        let mut order: Vec<_> = (1..keys.len()).filter(|&key| keys[key].count <= limit).collect();
        order.sort_by_key(|&key| std::cmp::Reverse(keys[key].count));
        let mut groups = vec![(vec![0], Partition::with_one_cell(rows))];
        for key in order {
            control.check()?;
            let Key { codes, count } = &keys[key];
            let joined = groups.iter().enumerate().find_map(|(index, (members, cells))| {
                let max_cells = if members.len() == 1 { limit } else { group_limit.max(cells.first.len()) };
                Some((index, cells.split(codes, *count, max_cells)?))
            });
            match joined {
                Some((index, cells)) => {
                    groups[index].0.push(key);
                    groups[index].1 = cells;
                }
                None => groups.extend(
                    Partition::with_one_cell(rows).split(codes, *count, limit).map(|c| (vec![0, key], c)),
                ),
            }
        }
        let mut tables = Vec::new();
        for (index, (members, cells)) in groups.iter().enumerate() {
            for (others, other) in &groups[..index] {
                control.check()?;
                if let Some(both) = cells.split(&other.cell_of, other.first.len(), limit) {
                    let members = [members, &others[1..]].concat();
                    tables.push(Cells::new(&keys, members, None, both.cell_of, both.first));
                }
            }
        }
        let as_cells =
            |(members, cells): (_, Partition)| Cells::new(&keys, members, None, cells.cell_of, cells.first);
        let groups: Vec<_> = groups.into_iter().map(as_cells).collect();
        let members: Vec<_> = groups.iter().map(|group| group.keys.clone()).collect();
        let mut plan = Self { keys, groups, tables, rows, limit, rejected_pairs: Vec::new() };
        for keys in members {
            control.check()?;
            plan.add_table(keys, limit);
        }
        Ok(plan)
    }

    pub fn find_group(&self, key: usize) -> Option<usize> {
        self.groups.iter().position(|group| group.contains_key(key))
    }

    /// The table with a cell for each pair of codes, unless it saves little and is not `required`.
    pub fn find_table(&mut self, a: usize, b: usize, required: bool) -> Option<usize> {
        let pair = [a.min(b), a.max(b)];
        if !required
            && (self.keys[a].count.max(self.keys[b].count) > self.limit
                || self.rejected_pairs.contains(&pair))
        {
            return None;
        }
        let mut keys = vec![0, pair[0], pair[1]];
        keys.dedup();
        let table_index = self.add_table(keys, if required { usize::MAX } else { self.limit });
        self.rejected_pairs.extend(table_index.is_none().then_some(pair));
        table_index
    }

    fn add_table(&mut self, keys: Vec<usize>, limit: usize) -> Option<usize> {
        let covering = (0..self.tables.len())
            .filter(|&table| keys.iter().all(|&key| self.tables[table].contains_key(key)));
        let parent = covering.min_by_key(|&table| self.tables[table].first_row.len());
        let parent_cells = parent.map(|table| &self.tables[table]);
        if parent_cells.is_some_and(|cells| cells.keys.len() == keys.len()) {
            return parent;
        }
        let mut cells =
            Partition::with_one_cell(parent_cells.map_or(self.rows, |cells| cells.first_row.len()));
        for &key in &keys[1..] {
            let codes = parent_cells.map_or(&self.keys[key].codes[..], |cells| cells.get_codes(key));
            cells = cells.split(codes, self.keys[key].count, limit)?;
        }
        if let Some(parent_cells) = parent_cells {
            if 4 * cells.first.len() > 3 * parent_cells.first_row.len() {
                return parent;
            }
            cells.first.iter_mut().for_each(|first| *first = parent_cells.first_row[*first as usize]);
        }
        self.tables.push(Cells::new(&self.keys, keys, parent, cells.cell_of, cells.first));
        Some(self.tables.len() - 1)
    }
}
