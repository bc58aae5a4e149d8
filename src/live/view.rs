//! What the user has chosen to see, and what each key does to that.

use super::Moment;
use super::reading::{History, Reading, Row, Table};
use super::save::save;
use crate::report::format::Format;
use crate::report::overview::{Label, Tree};
use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

const PAGE: isize = 10;

pub enum Outcome {
    Stay,
    Repaint,
    Quit,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Order {
    #[default]
    Amount,
    Rate,
    Count,
    Name,
}

#[derive(Default, PartialEq)]
pub enum Pane {
    #[default]
    Rows,
    /// The stacks of the chosen row.
    Paths,
    /// The finding and the warnings.
    Notes,
}

#[derive(Default)]
pub struct View {
    tool: &'static str,
    history: History,
    pub shown: Option<Reading>,
    /// The latest, while the screen is paused.
    waiting: Option<Reading>,
    pub is_paused: bool,
    pub status: String,
    /// What the last key has to say.
    pub message: Option<String>,
    /// By its title, since trees come and go. With none it is the first.
    tree: Option<String>,
    pub order: Order,
    pub filter: String,
    pub is_typing: bool,
    /// With none it is the first, whichever that is.
    chosen: Option<Label>,
    pub pane: Pane,
    /// Of the panes that are text.
    pub scroll: usize,
}

impl View {
    pub fn new(tool: &'static str) -> Self {
        Self {
            tool,
            ..Self::default()
        }
    }

    pub fn update(&mut self, moment: Option<Moment>, status: Option<String>) {
        if let Some(moment) = moment {
            self.waiting = Some(self.history.add(moment));
        }
        if !self.is_paused || self.shown.is_none() {
            self.shown = self.waiting.take().or(self.shown.take());
        }
        if let Some(status) = status {
            self.status = status;
        }
    }

    pub fn into_latest(self) -> Option<Moment> {
        Some(self.waiting.or(self.shown)?.moment)
    }

    pub fn tree_index(&self) -> usize {
        let mut trees = self.shown.iter().flat_map(|it| &it.moment.overview.trees);
        let found = trees.position(|it| Some(&it.title) == self.tree.as_ref());
        found.unwrap_or(0)
    }

    pub fn table(&self) -> Option<(&Tree, &Table)> {
        let shown = self.shown.as_ref()?;
        let index = self.tree_index();
        shown
            .moment
            .overview
            .trees
            .get(index)
            .zip(shown.tables.get(index))
    }

    /// Those that pass the filter, in order.
    pub fn rows(&self) -> Vec<&Row> {
        let filter = self.filter.to_lowercase();
        let passes = |Row { label, .. }: &&Row| {
            let has_it = |text: &str| text.to_lowercase().contains(&filter);
            filter.is_empty()
                || has_it(&label.name)
                || has_it(&label.whole_name)
                || has_it(&label.place())
        };
        let all = self.table().into_iter().flat_map(|(_, table)| &table.rows);
        let mut rows: Vec<&Row> = all.filter(passes).collect();
        let rate = |row: &Row| row.rate.unwrap_or(0.0);
        match self.order {
            Order::Amount => {}
            Order::Rate => rows.sort_by(|one, other| rate(other).total_cmp(&rate(one))),
            Order::Count => rows.sort_by_key(|row| std::cmp::Reverse(row.count)),
            Order::Name => {
                rows.sort_by_key(|row| (&row.label.name, &row.label.file, row.label.line))
            }
        }
        rows
    }

    /// None if the chosen row has gone.
    pub fn position_in(&self, rows: &[&Row]) -> Option<usize> {
        let is_chosen = |row: &&Row| self.chosen.as_ref().is_none_or(|it| *it == row.label);
        rows.iter().position(is_chosen)
    }

    fn go(&mut self, distance: isize) {
        if self.pane != Pane::Rows {
            self.scroll = self.scroll.saturating_add_signed(distance);
            return;
        }
        let rows = self.rows();
        let position = self
            .position_in(&rows)
            .unwrap_or(0)
            .saturating_add_signed(distance);
        let chosen = rows
            .get(position)
            .or(rows.last())
            .map(|it| it.label.clone());
        self.chosen = chosen;
    }

    fn open(&mut self, pane: Pane) {
        self.go(0);
        self.pane = pane;
        self.scroll = 0;
    }

    fn next_order(&mut self) {
        let has_counts = self
            .table()
            .is_some_and(|(tree, _)| tree.count_noun.is_some());
        self.chosen = None;
        self.order = match self.order {
            Order::Amount => Order::Rate,
            Order::Rate if has_counts => Order::Count,
            Order::Rate | Order::Count => Order::Name,
            Order::Name => Order::Amount,
        };
    }

    fn next_tree(&mut self) {
        let trees = self.shown.iter().flat_map(|it| &it.moment.overview.trees);
        let next = trees.map(|it| it.title.clone()).nth(self.tree_index() + 1);
        self.tree = next;
        self.chosen = None;
        self.pane = Pane::Rows;
    }

    fn save(&mut self, format: Format) {
        let saved = self
            .shown
            .as_ref()
            .map(|it| save(&it.moment, self.tool, format));
        self.message = Some(match saved {
            Some(Ok(name)) => format!("Saved {name}"),
            Some(Err(error)) => format!("{error:#}"),
            None => "There is nothing to save yet".into(),
        });
    }

    fn type_in(&mut self, key: KeyCode) {
        match key {
            KeyCode::Char(typed) if !typed.is_control() => self.filter.push(typed),
            KeyCode::Backspace => drop(self.filter.pop()),
            KeyCode::Esc => self.filter.clear(),
            _ => {}
        }
        self.is_typing = !matches!(key, KeyCode::Enter | KeyCode::Esc);
        self.chosen = None;
    }

    pub fn press(&mut self, key: KeyEvent) -> Outcome {
        self.message = None;
        let has_control = key.modifiers.contains(KeyModifiers::CONTROL);
        match key.code {
            KeyCode::Char('c') if has_control => return Outcome::Quit,
            KeyCode::Char('l') if has_control => return Outcome::Repaint,
            KeyCode::Char('h') if has_control && self.is_typing => self.type_in(KeyCode::Backspace),
            _ if has_control => {}
            code if self.is_typing => self.type_in(code),
            KeyCode::Char('q') => return Outcome::Quit,
            KeyCode::Up | KeyCode::Char('k') => self.go(-1),
            KeyCode::Down | KeyCode::Char('j') => self.go(1),
            KeyCode::PageUp => self.go(-PAGE),
            KeyCode::PageDown => self.go(PAGE),
            KeyCode::Home => self.go(isize::MIN),
            KeyCode::End => self.go(isize::MAX),
            KeyCode::Enter | KeyCode::Right if self.pane == Pane::Rows => self.open(Pane::Paths),
            KeyCode::Char('n') if self.pane != Pane::Notes => self.open(Pane::Notes),
            KeyCode::Esc if self.pane == Pane::Rows => self.filter.clear(),
            KeyCode::Esc | KeyCode::Left | KeyCode::Enter | KeyCode::Char('n') => {
                self.pane = Pane::Rows
            }
            KeyCode::Char('s') if self.pane == Pane::Rows => self.next_order(),
            KeyCode::Char('/') if self.pane == Pane::Rows => self.is_typing = true,
            KeyCode::Tab => self.next_tree(),
            KeyCode::Char('p' | ' ') => self.is_paused = !self.is_paused,
            KeyCode::Char('w') => self.save(Format::Json),
            KeyCode::Char('W') => self.save(Format::Html),
            _ => {}
        }
        Outcome::Stay
    }
}
