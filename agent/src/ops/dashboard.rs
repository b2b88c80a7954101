//! The screen: who the host is, where it stands, and what keeps it from being a node.

use std::convert::Infallible;
use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::time::Duration;

use billet_api::ops::{Finding, Level, Status, Verdict};
use billet_api::text;
use billet_sys::console;

use super::overview::Overview;
use crate::model::channel::Input;
use crate::model::status;

const TERMINAL: i32 = 2;
/// News comes in bursts, and drawing on a framebuffer is slow.
const PAUSE: Duration = Duration::from_secs(1);
/// The kernel writes its errors over the screen, as it must for a panic to be seen. This often, that is looked for.
const INSPECTION: Duration = Duration::from_secs(30);
const INDENT: usize = 13;
const PLAIN: &str = "0";
const BOLD: &str = "1";
const RED: &str = "1;31";
const GREEN: &str = "1;32";
const YELLOW: &str = "1;33";

nix::ioctl_read_bad!(read_size, nix::libc::TIOCGWINSZ, [u16; 4]);

pub async fn run(overview: &Overview, mut findings: Input<Vec<Finding>>) -> Infallible {
    let Some(mut terminal) = console::open(&format!("/dev/tty{TERMINAL}")) else { return std::future::pending().await };
    let contents = || std::fs::read(format!("/dev/vcs{TERMINAL}")).ok();
    let (mut shown, mut as_drawn) = (Vec::new(), None);
    let code = console::draw_qr_code(&overview.fingerprint.to_string());
    tokio::time::sleep(PAUSE).await;
    console::show(TERMINAL);
    loop {
        if contents() != as_drawn {
            shown.clear();
        }
        let rows = draw(&overview.status(), &findings.latest(), &code, size(&terminal));
        let changed = rows.iter().enumerate().filter(|(at, row)| shown.get(*at) != Some(*row));
        let text: String = changed.map(|(at, row)| format!("\x1b[?25l\x1b[{}H\x1b[K{row}", at + 1)).collect();
        shown = if terminal.write_all(text.as_bytes()).is_ok() { rows } else { Vec::new() };
        as_drawn = contents();
        tokio::select! {
            () = status::CHANGED.notified() => tokio::time::sleep(PAUSE).await,
            () = findings.changed() => {}
            () = tokio::time::sleep(INSPECTION) => {}
        }
    }
}

/// Rows and columns.
fn size(terminal: &File) -> (usize, usize) {
    let mut size = [0; 4];
    // SAFETY: `struct winsize` is four such numbers.
    let _ = unsafe { read_size(terminal.as_raw_fd(), &mut size) };
    (usize::from(size[0]).max(25), usize::from(size[1]).max(80))
}

/// Breaks text at spaces, and within words that are too long.
fn wrap(text: &str, width: usize) -> Vec<String> {
    let mut lines: Vec<Vec<char>> = Vec::new();
    for word in text::brief(text, 600).split_whitespace() {
        for piece in word.chars().collect::<Vec<char>>().chunks(width) {
            match lines.last_mut().filter(|line| line.len() + piece.len() < width) {
                Some(line) => line.extend([' '].iter().chain(piece)),
                None => lines.push(piece.into()),
            }
        }
    }
    lines.into_iter().map(String::from_iter).collect()
}

/// Every row of the screen. The text is on the left, and the QR code on the right.
fn draw(status: &Status, findings: &[Finding], code: &str, (height, columns): (usize, usize)) -> Vec<String> {
    let code: Vec<&str> = code.lines().collect();
    let width = (columns - 3).saturating_sub(code.first().map_or(0, |row| row.chars().count())).clamp(40, 90);
    let mut rows = vec![String::new(), format!(" \x1b[{BOLD}m{}", status.fingerprint), String::new()];
    let mut add = |title: &str, colour: &str, text: &str| {
        for (at, line) in wrap(text, width - INDENT).into_iter().enumerate() {
            rows.push(format!(" {:INDENT$}\x1b[{colour}m{line}", if at == 0 { title } else { "" }));
        }
    };
    add("Name", BOLD, &status.name);
    add("Version", PLAIN, &format!("Billet {}, Kubernetes {}", status.version, status.kubernetes));
    add(
        "Addresses",
        PLAIN,
        &Some(text::list(status.addresses.iter().take(4))).filter(|list| !list.is_empty()).unwrap_or("none".into()),
    );
    add("Node IPs", PLAIN, &text::list(&status.node_ips));
    add("Phase", PLAIN, &status.phase);
    let (open, troubled) = (Finding::first_open(findings), || status.parts.iter().filter(|part| part.name != "doctor"));
    match open {
        Some(finding) => {
            let (title, colour) =
                if finding.verdict == Verdict::Broken { ("Problem", RED) } else { ("Waiting", YELLOW) };
            add(title, colour, &format!("{}: {}", finding.step.name(), finding.detail));
            add("Fix", BOLD, &finding.fix);
        }
        None if !findings.is_empty() => add("State", GREEN, "the Node is Ready"),
        None => {}
    }
    for part in
        troubled().filter(|part| part.level >= Level::Problem || (part.level == Level::Waiting && findings.is_empty()))
    {
        if open.is_none_or(|finding| !finding.detail.contains(&part.message)) {
            let (title, colour) = if part.level == Level::Waiting { ("Waiting", YELLOW) } else { ("Problem", RED) };
            add(title, colour, &format!("{}: {}", part.name, part.message));
        }
    }
    rows.truncate(height - 2);
    rows.resize(height - 1, String::new());
    rows.push(" Alt-F1: the log    Alt-F2: this screen".into());
    let beside = |at: usize| code.get(at.checked_sub(1)?).map(|row| format!("\x1b[{}G{row}", width + 3));
    rows.iter().enumerate().map(|(at, row)| format!("{row}\x1b[0m{}", beside(at).unwrap_or_default())).collect()
}

#[cfg(test)]
mod tests {
    use billet_api::ops::Step;

    use super::*;

    #[test]
    fn text_is_wrapped_and_cannot_move_the_cursor() {
        assert_eq!(wrap("ab cd efghijk l", 5), ["ab cd", "efghi", "jk l"]);
        let detail = format!("\x1b[2J{}", "long ".repeat(900));
        let finding = Finding { step: Step::Dns, verdict: Verdict::Broken, detail, fix: String::new() };
        let rows = draw(&Status::default(), &[finding], &console::draw_qr_code("A"), (25, 80));
        assert!(
            rows.len() == 25 && !rows.concat().contains("\x1b[2J") && rows.concat().contains("dns: \\u{1b}[2Jlong")
        );
    }
}
