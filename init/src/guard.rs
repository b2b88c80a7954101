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
}
