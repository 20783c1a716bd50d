//! The terminal's alternate screen, which is given back when this is dropped.

use std::io::{self, Write};

use console::{Style, Term};
use nix::sys::signal::{Signal, raise};

use super::text::{Line, Tone};

const ENTER: &str = "\x1b[?1049h\x1b[?25l";
const LEAVE: &str = "\x1b[?25h\x1b[?1049l";
const HOME: &str = "\x1b[H";
const CLEAR_TO_RIGHT: &str = "\x1b[K";
const CLEAR_BELOW: &str = "\x1b[J";

pub struct Screen(Term);

impl Screen {
    /// `None` for a pipe, a file, or a terminal that cannot move its cursor.
    pub fn open() -> Option<Self> {
        let terminal = Term::stdout();
        let is_able = terminal.is_term() && std::env::var("TERM").is_ok_and(|name| name != "dumb");
        is_able.then(|| {
            _ = send(ENTER);
            Self(terminal)
        })
    }

    /// Writes over the last frame, because clearing it first would flicker.
    pub fn draw(&self, lines: &[Line]) -> io::Result<()> {
        let (height, width) = self.0.size();
        // Clearing to the right of the last column would erase it.
        let rows = fit(lines, usize::from(width).saturating_sub(1), height.into());
        let rows: Vec<_> = rows
            .iter()
            .map(|row| format!("{}{CLEAR_TO_RIGHT}", style(row.tone).apply_to(&row.text)))
            .collect();
        send(&format!("{HOME}{}{CLEAR_BELOW}", rows.join("\r\n")))
    }

    /// Does what Ctrl-Z would, with the shell's own screen showing meanwhile.
    pub fn suspend(&self) -> io::Result<()> {
        send(LEAVE)?;
        raise(Signal::SIGSTOP)?;
        send(ENTER)
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        _ = send(LEAVE);
    }
}

fn send(text: &str) -> io::Result<()> {
    let mut out = io::stdout().lock();
    out.write_all(text.as_bytes()).and_then(|()| out.flush())
}

fn style(tone: Tone) -> Style {
    match tone {
        Tone::Plain => Style::new(),
        Tone::Good => Style::new().green(),
        Tone::Doubtful => Style::new().yellow(),
        Tone::Bad => Style::new().red().bold(),
        Tone::Faint => Style::new().dim(),
    }
}

/// Keys and application names are other people's text, and must not steer the terminal.
pub fn printable(text: &str) -> String {
    crate::output::printable(&text.replace(char::is_control, " ")).into_owned()
}

/// Breaks lines between words, and says how many rows there was no room for.
fn fit(lines: &[Line], width: usize, height: usize) -> Vec<Line> {
    let mut rows = Vec::new();
    for line in lines {
        let mut texts = vec![String::new()];
        for word in printable(&line.text).split_inclusive(' ') {
            let fits = |row: &str| console::measure_text_width(&format!("{row}{}", word.trim_end())) <= width;
            match texts.last_mut() {
                Some(row) if row.trim().is_empty() || fits(row) => row.push_str(word),
                _ => texts.push(" ".repeat(line.indent) + word),
            }
        }
        rows.extend(
            texts.iter().map(|text| Line::new(line.tone, console::truncate_str(text.trim_end(), width, "…"))),
        );
    }
    if rows.len() > height {
        let hidden = rows.split_off(height.saturating_sub(1)).len();
        let note = format!("… {hidden} more lines: see `tidemark status`");
        rows.push(Line::new(Tone::Faint, console::truncate_str(&note, width, "")));
    }
    rows
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fitted(lines: &[&str], width: usize, height: usize) -> Vec<String> {
        let lines: Vec<_> = lines.iter().map(|text| Line::new(Tone::Plain, *text)).collect();
        fit(&lines, width, height).into_iter().map(|row| row.text).collect()
    }

    #[test]
    fn a_frame_stays_within_the_terminal_and_carries_no_control_characters() {
        assert_eq!(fitted(&["one two three", "", "a\x1b[2Jb"], 9, 5), ["one two", "    three", "", "a [2Jb"]);
        assert_eq!(fitted(&["unbreakable"], 6, 5), ["unbre…"]);
        assert_eq!(fitted(&["a", "b", "c"], 14, 2), ["a", "… 2 more lines"]);
    }
}
