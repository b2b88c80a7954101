//! Calls that fail while a file is open.
//!
//! Closing ours is not enough. A program that any thread starts has a copy of each open file until it has been loaded,
//! so a mount or a device can stay busy for a moment.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::time::{Duration, Instant};

const DEADLINE: Duration = Duration::from_secs(10);

/// Repeats a call while the kernel says `EBUSY`, up to a deadline.
pub fn outwait<T, E: Into<anyhow::Error>>(call: impl FnMut() -> Result<T, E>) -> anyhow::Result<T> {
    within(DEADLINE, call)
}

fn within<T, E: Into<anyhow::Error>>(deadline: Duration, mut call: impl FnMut() -> Result<T, E>) -> anyhow::Result<T> {
    let start = Instant::now();
    loop {
        match call().map_err(Into::into) {
            Err(error) if is_busy(&error) && start.elapsed() < deadline => {
                std::thread::sleep(Duration::from_millis(20))
            }
            outcome => return outcome,
        }
    }
}

fn is_busy(error: &anyhow::Error) -> bool {
    error.downcast_ref() == Some(&nix::Error::EBUSY)
        || error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::ResourceBusy)
}

pub fn unmount(folder: &str) -> anyhow::Result<()> {
    outwait(|| nix::mount::umount(folder))
}

/// Opens a disk or a partition. This fails if it is mounted, or if something else has taken it or a part of it.
pub fn take(device: &str) -> anyhow::Result<File> {
    outwait(|| File::options().read(true).write(true).custom_flags(nix::libc::O_EXCL).open(device))
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;
    use nix::errno::Errno::{EBUSY, EIO};

    use super::*;

    #[test]
    fn only_what_is_busy_is_tried_again_and_only_until_the_deadline() {
        type Fault = fn() -> anyhow::Error;
        let cases: [(Fault, Duration, usize); 6] = [
            (|| EBUSY.into(), DEADLINE, 3),
            (|| io::Error::from(EBUSY).into(), DEADLINE, 3),
            (|| anyhow!(EBUSY).context("cannot mount"), DEADLINE, 3),
            (|| EBUSY.into(), Duration::ZERO, 1),
            (|| EIO.into(), DEADLINE, 1),
            (|| io::Error::from(EIO).into(), DEADLINE, 1),
        ];
        for (error, deadline, expected) in cases {
            let mut calls = 0;
            let outcome = within(deadline, || {
                calls += 1;
                if calls < 3 { Err(error()) } else { Ok(()) }
            });
            assert_eq!((calls, outcome.is_ok()), (expected, expected == 3), "{:#}", error());
        }
    }
}
