//! Lines for whoever watches a serial console or the screen's first terminal, and the switch to its second.

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use nix::libc::{O_NOCTTY, O_NONBLOCK};
use nix::sys::termios::{self, SetArg};
use qrcode::render::unicode::Dense1x2;
use qrcode::{EcLevel, QrCode};

use crate::serial;

nix::ioctl_write_int_bad!(activate_terminal, 0x5606);

/// The longest that a terminal may hold up a line.
const PATIENCE: Duration = Duration::from_secs(1);

/// A terminal that was opened not to block. It refuses a write while it is full, and while anyone else is writing.
struct Terminal {
    file: File,
    /// Whether the last text was lost. There is no waiting until one gets through.
    is_stuck: AtomicBool,
}

impl Terminal {
    fn new(file: File) -> Self {
        Self { file, is_stuck: AtomicBool::new(false) }
    }

    fn print(&self, text: &str) {
        let (mut rest, begun) = (text.as_bytes(), Instant::now());
        let patience = if self.is_stuck.load(Ordering::Relaxed) { Duration::ZERO } else { PATIENCE };
        while !rest.is_empty() {
            match (&self.file).write(rest) {
                Ok(count @ 1..) => rest = rest.get(count..).unwrap_or_default(),
                Err(error) if error.kind() == ErrorKind::WouldBlock && begun.elapsed() < patience => {
                    std::thread::sleep(Duration::from_millis(2));
                }
                _ => break,
            }
        }
        self.is_stuck.store(!rest.is_empty(), Ordering::Relaxed);
    }
}

/// Prints `billet: <message>`. A port that nobody drains costs one short wait, then loses lines and stops nothing.
pub fn line(message: &str) {
    print(&format!("billet: {}\n", billet_api::text::brief(message, 600)));
}

/// A QR code for a screen with light text on black.
pub fn draw_qr_code(text: &str) -> String {
    let Ok(code) = QrCode::with_error_correction_level(text, EcLevel::L) else { return String::new() };
    code.render::<Dense1x2>().dark_color(Dense1x2::Light).light_color(Dense1x2::Dark).build() + "\n"
}

pub fn qr_code(text: &str) {
    print(&draw_qr_code(text));
}

pub fn open(path: &str) -> Option<File> {
    File::options().write(true).custom_flags(O_NOCTTY | O_NONBLOCK).open(path).ok()
}

/// The kernel sets the speed only of the one port that has its own messages.
fn open_port(port: &serial::Port) -> Option<File> {
    let file = open(&format!("/dev/{}", port.name))?;
    if let (Some(speed), Ok(mut settings)) = (port.speed, termios::tcgetattr(&file)) {
        let _ = termios::cfsetspeed(&mut settings, speed)
            .and_then(|()| termios::tcsetattr(&file, SetArg::TCSANOW, &settings));
    }
    Some(file)
}

fn print(text: &str) {
    static TERMINALS: OnceLock<Vec<Terminal>> = OnceLock::new();
    let find = || serial::ports().iter().filter_map(open_port).chain(open("/dev/tty1")).map(Terminal::new).collect();
    TERMINALS.get_or_init(find).iter().for_each(|terminal| terminal.print(text));
}

/// Brings a terminal to the screen, as Alt and a function key would.
pub fn show(number: i32) {
    // SAFETY: the call takes a number, and no memory.
    open("/dev/tty1").map(|terminal| unsafe { activate_terminal(terminal.as_raw_fd(), number) });
}

/// For when the dashboard would be out of date.
pub fn show_lines() {
    show(1);
}

/// Makes a panic's message visible, wherever standard error leads.
pub fn report_panics() {
    std::panic::set_hook(Box::new(|panic| line(&format!("internal error: {panic}"))));
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    /// The far end of a pseudo-terminal, and its path.
    fn port() -> (nix::pty::PtyMaster, String) {
        let far = nix::pty::posix_openpt(nix::fcntl::OFlag::O_RDWR | nix::fcntl::OFlag::O_NOCTTY).unwrap();
        nix::pty::unlockpt(&far).unwrap();
        let path = nix::pty::ptsname_r(&far).unwrap();
        (far, path)
    }

    #[test]
    fn writers_that_meet_at_a_terminal_lose_nothing() {
        let (mut far, path) = port();
        let writers = ["a", "b", "c"].map(|letter| {
            let terminal = Terminal::new(open(&path).unwrap());
            std::thread::spawn(move || (0..2000).for_each(|_| terminal.print(&letter.repeat(50))))
        });
        // Reading fails once the last writer has closed its end.
        let mut heard = Vec::new();
        far.read_to_end(&mut heard).unwrap_err();
        writers.into_iter().for_each(|writer| writer.join().unwrap());
        assert_eq!(b"abc".map(|letter| heard.iter().filter(|byte| **byte == letter).count()), [100_000; 3]);
    }

    #[test]
    fn a_port_that_nobody_drains_is_given_up_on_until_it_moves() {
        let (_far, path) = port();
        let terminal = Terminal::new(open(&path).unwrap());
        let flow = |action| termios::tcflow(&terminal.file, action).unwrap();
        flow(termios::FlowArg::TCOOFF);
        // Hours, if each were waited for.
        (0..10_000).for_each(|_| terminal.print("lost"));
        assert!(terminal.is_stuck.load(Ordering::Relaxed));
        flow(termios::FlowArg::TCOON);
        terminal.print("heard");
        assert!(!terminal.is_stuck.load(Ordering::Relaxed));
    }
}
