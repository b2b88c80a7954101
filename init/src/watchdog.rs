//! The hardware watchdog, which resets the machine if PID 1 or the kernel below it stops.

use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use billet_sys::{files, logs};

/// The longest that PID 1 may sleep.
pub const INTERVAL: Duration = Duration::from_secs(10);
const TIMEOUT_SECONDS: i32 = 60;

nix::ioctl_readwrite!(set_timeout, b'W', 6, i32);

struct Watchdog {
    device: Option<File>,
    fed: Option<Instant>,
}

fn lock() -> MutexGuard<'static, Watchdog> {
    static WATCHDOG: Mutex<Watchdog> = Mutex::new(Watchdog { device: None, fed: None });
    WATCHDOG.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Arms it as soon as a driver provides one.
pub fn feed() {
    let mut watchdog = lock();
    if watchdog.fed.is_some_and(|fed| fed.elapsed() < INTERVAL / 2) {
        return;
    }
    watchdog.fed = Some(Instant::now());
    if let Some(device) = &mut watchdog.device {
        let _ = device.write_all(b"1");
    } else if let Ok(device) = File::options().write(true).open("/dev/watchdog0") {
        let (mut seconds, name) = (TIMEOUT_SECONDS, files::label("/sys/class/watchdog/watchdog0/identity"));
        // SAFETY: the call reads and writes the one number that it is given.
        let is_set = unsafe { set_timeout(device.as_raw_fd(), &mut seconds) }.is_ok();
        let delay = if is_set { format!("{seconds} s") } else { "its own time".into() };
        watchdog.device = Some(device);
        drop(watchdog);
        logs::announce(&format!("watchdog: {name} resets a hung system after {delay}"));
    }
}

/// Some would switch a machine on again.
pub fn disarm() {
    lock().device.take().map(|mut device| device.write_all(b"V"));
}
