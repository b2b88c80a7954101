//! Where each machine has got to. On a terminal each has a line that changes; anywhere else each step is a line.

use std::collections::HashMap;
use std::io::IsTerminal;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, SyncSender};
use std::time::{Duration, Instant, UNIX_EPOCH};

use billet_api::text;
use indicatif::{MultiProgress, ProgressBar, ProgressDrawTarget, ProgressStyle};

/// Past this, the machine that has been quiet longest is forgotten.
const MAX_MACHINES: usize = 1024;
/// Firmware repeats its questions.
const REPEAT: Duration = Duration::from_secs(30);
const MAX_LINES_PER_SECOND: u32 = 1000;
/// The notes that may wait for a reader of the output. Further ones are only counted.
const BACKLOG: usize = 4096;

/// A thread of its own prints, so that a full pipe or a stopped terminal holds up no machine.
pub struct Journal {
    notes: SyncSender<Note>,
    dropped: Arc<AtomicUsize>,
}

struct Note {
    machine: String,
    event: String,
    /// In Unix seconds.
    time: u64,
}

struct Printer {
    screen: Option<MultiProgress>,
    machines: HashMap<String, Machine>,
    /// A second, and the lines that it has had.
    rate: (u64, u32),
}

struct Machine {
    event: String,
    at: Instant,
    line: Option<ProgressBar>,
}

impl Note {
    fn new(machine: &str, event: &str) -> Self {
        Self {
            machine: machine.into(),
            event: text::brief(event, 600),
            time: UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
        }
    }
}

impl Journal {
    pub fn start() -> std::io::Result<Self> {
        let (notes, waiting) = mpsc::sync_channel(BACKLOG);
        let journal = Self { notes, dropped: Arc::default() };
        let dropped = journal.dropped.clone();
        std::thread::Builder::new().spawn(move || {
            let mut printer = Printer::new();
            while let Ok(first) = waiting.recv() {
                [first].into_iter().chain(waiting.try_iter()).for_each(|note| printer.show(note));
                if let count @ 1.. = dropped.swap(0, Ordering::Relaxed) {
                    printer.print(Note::new("output", &format!("was not read, and lacks {count} lines")));
                }
            }
        })?;
        Ok(journal)
    }

    pub fn note(&self, machine: &str, event: &str) {
        if self.notes.try_send(Note::new(machine, event)).is_err() {
            self.dropped.fetch_add(1, Ordering::Relaxed);
        }
    }
}

impl Printer {
    fn new() -> Self {
        let screen = MultiProgress::with_draw_target(ProgressDrawTarget::stdout());
        let is_shown = std::io::stdout().is_terminal() && !screen.is_hidden();
        Self { screen: is_shown.then_some(screen), machines: HashMap::new(), rate: (0, 0) }
    }

    fn show(&mut self, note: Note) {
        let last = self.machines.get(&note.machine);
        if last.is_some_and(|last| last.event == note.event && last.at.elapsed() < REPEAT) {
            return;
        }
        self.rate = (note.time, if self.rate.0 == note.time { self.rate.1.saturating_add(1) } else { 1 });
        if self.rate.1 <= MAX_LINES_PER_SECOND {
            self.print(note);
        }
    }

    fn print(&mut self, Note { machine, event, time }: Note) {
        let machines = &mut self.machines;
        let known = machines.remove(&machine).and_then(|last| last.line);
        if machines.len() >= MAX_MACHINES {
            let oldest = machines.values().map(|machine| machine.at).min();
            machines.retain(|_, machine| Some(machine.at) != oldest);
        }
        let style = || ProgressStyle::with_template("{wide_msg}").expect("the template is valid");
        let line = known.or_else(|| Some(self.screen.as_ref()?.add(ProgressBar::no_length().with_style(style()))));
        let text = format!("{:02}:{:02}:{:02}Z  {machine}  {event}", time / 3600 % 24, time / 60 % 60, time % 60);
        match &line {
            Some(line) => {
                line.set_message(text);
                line.force_draw();
            }
            None => say!("{text}"),
        }
        machines.insert(machine, Machine { event, at: Instant::now(), line });
    }
}
