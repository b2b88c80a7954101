//! Lets PID 1 outlive a panic. Nothing unwinds in the agent, so a thread that panics is put to sleep for good before
//! it can abort the process, and whoever waits for it is told.

use std::cell::Cell;
use std::sync::mpsc::{self, Sender};
use std::thread;

use billet_sys::console;

thread_local! {
    /// Dropped when its thread ends or panics.
    static ALIVE: Cell<Option<Sender<()>>> = const { Cell::new(None) };
}

pub fn install() {
    std::panic::set_hook(Box::new(|panic| {
        console::line(&format!("internal error: {panic}"));
        sleep_for_good()
    }));
}

fn sleep_for_good() -> ! {
    let _ = ALIVE.try_with(Cell::take);
    loop {
        thread::park();
    }
}

/// Does the work on a thread of its own. `None` means that it panicked, and that nothing of it was dropped.
pub fn run<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    let ((alive, ended), (give, result)) = (mpsc::channel(), mpsc::channel());
    let thread = thread::Builder::new().spawn(move || {
        ALIVE.set(Some(alive));
        let _ = give.send(work());
        ALIVE.take();
    });
    thread.ok()?;
    let _ = ended.recv();
    result.try_recv().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_that_is_put_to_sleep_frees_its_caller() {
        assert_eq!([run(|| 1), run(|| sleep_for_good()), run(|| 3)], [Some(1), None, Some(3)]);
    }

    /// A panic in a function that cannot unwind aborts its process, as every panic in the agent does.
    extern "C" fn read_past_the_end() {
        let _ = [0][std::hint::black_box(1)];
    }

    #[test]
    fn pid_1_outlives_a_real_panic() {
        if std::process::id() == 1 {
            if std::env::var("GUARD").unwrap() == "on" {
                install();
            }
            let results = [run(|| read_past_the_end()), run(|| read_past_the_end()), run(|| ())];
            std::process::exit(if results == [None, None, Some(())] { 42 } else { 1 });
        }
        let as_pid_1 = |guard: &str| {
            let mut command = std::process::Command::new("unshare");
            // With a /dev of its own, it writes to none of this machine's terminals.
            command.args(["--map-root-user", "--mount", "--pid", "--fork"]);
            command.args(["sh", "-c", "mount -t tmpfs none /dev && exec \"$0\" pid_1_outlives_a_real_panic"]);
            command.arg(std::env::current_exe().unwrap()).env("GUARD", guard).output().unwrap()
        };
        let guarded = as_pid_1("on");
        assert_eq!(guarded.status.code(), Some(42), "{guarded:?}");
        assert_ne!(as_pid_1("off").status.code(), Some(42));
    }
}
