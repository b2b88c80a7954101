//! Lines for whoever watches the first serial port or the screen's first terminal, and the switch to its second.

use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::OnceLock;

use nix::libc::{O_NOCTTY, O_NONBLOCK};
use qrcode::render::unicode::Dense1x2;
use qrcode::{EcLevel, QrCode};

nix::ioctl_write_int_bad!(activate_terminal, 0x5606);

/// Prints `billet: <message>`. It never blocks: a port that nobody drains loses lines, and stops nothing.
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

fn print(text: &str) {
    static DEVICES: OnceLock<Vec<File>> = OnceLock::new();
    for mut device in DEVICES.get_or_init(|| ["/dev/ttyS0", "/dev/tty1"].into_iter().filter_map(open).collect()) {
        let _ = device.write_all(text.as_bytes());
    }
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
