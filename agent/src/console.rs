//! Lines for whoever stands at the screen or watches the first serial port.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::OnceLock;

use nix::libc::{O_NOCTTY, O_NONBLOCK};
use qrcode::render::unicode::Dense1x2;
use qrcode::{EcLevel, QrCode};

/// Prints `billet: <message>`. It never blocks: a port that nobody drains loses lines, and stops nothing.
pub fn line(message: &str) {
    print(&format!("billet: {}\n", billet_api::text::brief(message, 600)));
}

/// Draws a QR code for a screen with light text on black.
pub fn qr_code(text: &str) {
    let Ok(code) = QrCode::with_error_correction_level(text, EcLevel::L) else { return };
    print(&(code.render::<Dense1x2>().dark_color(Dense1x2::Light).light_color(Dense1x2::Dark).build() + "\n"));
}

fn print(text: &str) {
    static DEVICES: OnceLock<Vec<File>> = OnceLock::new();
    let open = |path: &&str| File::options().write(true).custom_flags(O_NOCTTY | O_NONBLOCK).open(path).ok();
    for mut device in DEVICES.get_or_init(|| ["/dev/ttyS0", "/dev/tty0"].iter().filter_map(open).collect()) {
        let _ = device.write_all(text.as_bytes());
    }
}

/// Makes a panic's message visible, wherever standard error leads.
pub fn report_panics() {
    std::panic::set_hook(Box::new(|panic| line(&format!("internal error: {panic}"))));
}
