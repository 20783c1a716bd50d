//! Deals steps at random, from a model of the schema that the steps so far have made.

mod builtins;
mod columns;
mod model;
mod own_types;
mod partitions;
mod settings;
mod tables;
mod values;
mod writes;

use fastrand::Rng;

use super::step::{Actor, Step, script};
use model::{Model, Table};

const TABLES: usize = 3;
const MAX_REDEALS: usize = 100;

/// Adds steps that concern a table, and changes the model to match. `None` if the table does not lend itself.
type Move = fn(&mut Dealer, &mut Table) -> Option<()>;

pub struct Dealer {
    random: Rng,
    model: Model,
    before_last_deal: Model,
    steps: Vec<Step>,
    /// Each as many times as its weight.
    moves: Vec<Move>,
    /// The mean number of steps between checks.
    burst: u32,
    opening_settings: u32,
    /// For new names. It is not in the model, since a deal that is taken back may have used some.
    serial: u32,
    tables_made: u32,
}

impl Dealer {
    /// Each round does without half of the migrations, so that the others meet more often, and a frequent
    /// failure does not hide the rest.
    pub fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let migrations =
            [columns::MOVES, own_types::MOVES, partitions::MOVES, settings::MOVES, tables::MOVES];
        let migrations = migrations.into_iter().flatten().filter(|_| random.bool());
        let moves =
            writes::MOVES.iter().chain(migrations).flat_map(|&(weight, it)| vec![it; weight]).collect();
        Self {
            moves,
            burst: random.u32(12..40),
            opening_settings: random.u32(0..6),
            random,
            model: Model::default(),
            before_last_deal: Model::default(),
            steps: Vec::new(),
            serial: 0,
            tables_made: 0,
        }
    }

    pub fn deal_without(&mut self, avoided: &[String]) -> Option<Vec<Step>> {
        for _ in 0..MAX_REDEALS {
            let steps = self.deal();
            let text = script(&steps);
            if !avoided.iter().any(|it| text.contains(it)) {
                return Some(steps);
            }
            self.take_back();
        }
        None
    }

    fn deal(&mut self) -> Vec<Step> {
        self.before_last_deal = self.model.clone();
        if self.opening_settings > 0 {
            self.opening_settings -= 1;
            settings::set_lastingly(self);
        } else if self.model.tables.len() < TABLES {
            let table = tables::create(self);
            self.model.tables.push(table);
        } else if let Some(place) = self.model.tables.iter().position(|table| table.opening_inserts > 0) {
            self.model.tables[place].opening_inserts -= 1;
            self.before_last_deal = self.model.clone();
            self.play(place, writes::insert);
        } else if self.model.tables.iter().any(|table| table.stream.is_some()) {
            let streams = self.model.tables.iter_mut().filter_map(|table| table.stream.take());
            self.steps.extend(streams.map(Step::Stream));
        } else {
            while self.steps.is_empty() {
                let (place, chosen) = (self.random.usize(..TABLES), self.random.usize(..self.moves.len()));
                self.play(place, self.moves[chosen]);
            }
            for step in std::mem::take(&mut self.steps) {
                let check = self.one_in(self.burst).then_some(Step::Check);
                self.steps.extend([step].into_iter().chain(check));
            }
        }
        std::mem::take(&mut self.steps)
    }

    /// The last deal was not played to its end.
    pub fn take_back(&mut self) {
        self.model = self.before_last_deal.clone();
    }

    fn play(&mut self, place: usize, chosen: Move) {
        let mut table = self.model.tables.remove(place);
        if chosen(self, &mut table).is_none() {
            self.steps.clear();
            self.take_back();
        } else if !table.is_dropped {
            for step in self.steps.iter_mut().filter(|_| table.is_keyless) {
                if let Step::Sql { text, disruptive, .. } = step {
                    // Its trigger names every column.
                    *disruptive |= text.starts_with("ALTER TABLE") && !text.contains(" PARTITION ");
                }
            }
            self.model.tables.insert(place, table);
        }
    }

    fn say(&mut self, actor: Actor, text: String) {
        self.steps.push(Step::Sql { actor, text, disruptive: false });
    }

    /// A change that the pipeline must follow by itself.
    fn migrate(&mut self, text: String) {
        self.say(Actor::Owner, text);
    }

    /// A change after which the pipeline may ask for a command.
    fn disrupt(&mut self, text: String) {
        self.steps.push(Step::Sql { actor: Actor::Owner, text, disruptive: true });
    }

    /// Makes one transaction of the last `count` steps, which are SQL.
    fn atomically(&mut self, count: usize) {
        let (mut texts, mut any_disruptive) = (Vec::new(), false);
        for step in self.steps.split_off(self.steps.len() - count) {
            if let Step::Sql { text, disruptive, .. } = step {
                texts.push(text);
                any_disruptive |= disruptive;
            }
        }
        self.steps.push(Step::Sql {
            actor: Actor::Owner,
            text: texts.join("; "),
            disruptive: any_disruptive,
        });
    }

    fn perhaps_atomically(&mut self, count: usize) {
        if self.random.bool() {
            self.atomically(count);
        }
    }

    fn one_in(&mut self, chances: u32) -> bool {
        self.random.u32(..chances) == 0
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())].clone()
    }

    /// The place of one of the items that fit.
    fn place<T>(&mut self, items: &[T], fits: impl Fn(&T) -> bool) -> Option<usize> {
        self.random.choice((0..items.len()).filter(|&place| fits(&items[place])).collect::<Vec<_>>())
    }

    fn new_name(&mut self, stem: &str) -> String {
        self.serial += 1;
        format!("{stem}{}", self.serial)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ddl::step::parse_script;

    fn dealt(seed: u64) -> Vec<Step> {
        let mut dealer = Dealer::new(seed);
        (0..200).flat_map(|_| dealer.deal()).collect()
    }

    #[test]
    fn a_seed_deals_one_script_which_reads_back() {
        for seed in 0..20 {
            let steps = dealt(seed);
            assert_eq!(steps, dealt(seed));
            assert_ne!(steps, dealt(seed + 1));
            assert_eq!(parse_script(&script(&steps)).unwrap(), steps);
        }
    }
}
