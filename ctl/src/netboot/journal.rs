//! Where each machine has got to. On a terminal each has a line that changes; anywhere else each step is a line.

use std::collections::HashMap;
use std::io::IsTerminal;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant, UNIX_EPOCH};

use billet_api::text;
use indicatif::{MultiProgress, ProgressBar, ProgressDrawTarget, ProgressStyle};

/// Past this, the machine that has been quiet longest is forgotten.
const MAX_MACHINES: usize = 1024;
/// Firmware repeats its questions.
const REPEAT: Duration = Duration::from_secs(30);
const MAX_LINES_PER_SECOND: u32 = 1000;

pub struct Journal {
    screen: Option<MultiProgress>,
    pages: Mutex<Pages>,
}

#[derive(Default)]
struct Pages {
    machines: HashMap<String, Machine>,
    /// A second, and the lines that it has had.
    rate: (u64, u32),
}

struct Machine {
    event: String,
    at: Instant,
    line: Option<ProgressBar>,
}

impl Default for Journal {
    fn default() -> Self {
        let screen = MultiProgress::with_draw_target(ProgressDrawTarget::stdout());
        Self {
            screen: (std::io::stdout().is_terminal() && !screen.is_hidden()).then_some(screen),
            pages: Mutex::default(),
        }
    }
}

impl Journal {
    pub fn note(&self, machine: &str, event: &str) {
        let mut pages = self.pages.lock().unwrap_or_else(PoisonError::into_inner);
        let Pages { machines, rate } = &mut *pages;
        let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        *rate = (now, if rate.0 == now { rate.1.saturating_add(1) } else { 1 });
        let is_repeat = machines.get(machine).is_some_and(|last| last.event == event && last.at.elapsed() < REPEAT);
        if is_repeat || rate.1 > MAX_LINES_PER_SECOND {
            return;
        }
        let known = machines.remove(machine).and_then(|last| last.line);
        if machines.len() >= MAX_MACHINES {
            let oldest = machines.values().map(|machine| machine.at).min();
            machines.retain(|_, machine| Some(machine.at) != oldest);
        }
        let style = || ProgressStyle::with_template("{wide_msg}").expect("the template is valid");
        let line = known.or_else(|| Some(self.screen.as_ref()?.add(ProgressBar::no_length().with_style(style()))));
        let text = format!(
            "{:02}:{:02}:{:02}Z  {machine}  {}",
            now / 3600 % 24,
            now / 60 % 60,
            now % 60,
            text::brief(event, 600)
        );
        match &line {
            Some(line) => {
                line.set_message(text);
                line.force_draw();
            }
            None => say!("{text}"),
        }
        machines.insert(machine.into(), Machine { event: event.into(), at: Instant::now(), line });
    }
}
