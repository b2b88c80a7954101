//! Which serial ports are consoles: those that `console=` names, and the one in ACPI's SPCR table. An image for
//! arm64 names none, and the kernel takes the firmware's.

use billet_api::release::DEFAULT_CONSOLE;
use nix::sys::termios::BaudRate;

use crate::files;

/// Each in bits per second, with its code in the SPCR.
const SPEEDS: [(&str, u8, BaudRate); 5] = [
    ("9600", 3, BaudRate::B9600),
    ("19200", 4, BaudRate::B19200),
    ("38400", u8::MAX, BaudRate::B38400),
    ("57600", 6, BaudRate::B57600),
    ("115200", 7, BaudRate::B115200),
];

#[derive(Debug, PartialEq)]
pub struct Port {
    /// In `/dev`.
    pub name: String,
    pub speed: Option<BaudRate>,
}

pub fn ports() -> Vec<Port> {
    let at = |address: u64| {
        let is_there = |name: &String| {
            let place = |file: &str| number(&files::attribute(format!("/sys/class/tty/{name}/{file}")));
            name.starts_with("ttyS") && address != 0 && [place("port"), place("iomem_base")].contains(&Some(address))
        };
        files::names("/sys/class/tty").into_iter().find(is_there)
    };
    // Before /proc is mounted there is no command line.
    let command_line = std::fs::read_to_string("/proc/cmdline").unwrap_or(DEFAULT_CONSOLE.into());
    if !command_line.contains("console=") {
        return of_kernel(&files::attribute("/sys/class/tty/console/active"));
    }
    choose(&command_line, &std::fs::read("/sys/firmware/acpi/tables/SPCR").unwrap_or_default(), at)
}

/// The ports among the kernel's consoles, whose speed it has set.
fn of_kernel(active: &str) -> Vec<Port> {
    let ports = active.split_whitespace().filter(|name| name.trim_start_matches("tty").parse::<u8>().is_err());
    ports.map(|name| Port { name: name.into(), speed: None }).collect()
}

fn number(text: &str) -> Option<u64> {
    u64::from_str_radix(text.strip_prefix("0x")?, 16).ok()
}

/// The firmware has a say only if nobody has named a console. `at` gives the port at an address.
fn choose(command_line: &str, spcr: &[u8], at: impl Fn(u64) -> Option<String>) -> Vec<Port> {
    let words = command_line.split_whitespace().take_while(|word| *word != "--");
    let named: Vec<&str> = words.filter(|word| word.starts_with("console=") && *word != "console=tty0").collect();
    let parse = |word: &&str| {
        let parts: Vec<&str> = word.trim_start_matches("console=").split(',').collect();
        let name = match parts[..] {
            ["uart" | "uart8250", _, address, ..] => at(number(address)?)?,
            [name, ..] if ["ttyS", "ttyUSB", "ttyAMA", "hvc"].iter().any(|kind| name.starts_with(kind)) => name.into(),
            _ => return None,
        };
        let digits = parts.last()?.split(|c: char| !c.is_ascii_digit()).next()?;
        Some(Port { name, speed: SPEEDS.iter().find(|speed| speed.0 == digits).map(|speed| speed.2) })
    };
    let of_firmware = || {
        let name = at(u64::from_le_bytes(*spcr.get(44..)?.first_chunk()?))?;
        // 0 means the speed that the firmware has left, which opening the port would not keep.
        let speed =
            SPEEDS.iter().find(|speed| Some(&speed.1) == spcr.get(58)).map_or(BaudRate::B115200, |speed| speed.2);
        Some(Port { name, speed: Some(speed) })
    };
    let mut ports = Vec::<Port>::new();
    for port in named.iter().filter_map(parse).chain((named == [DEFAULT_CONSOLE]).then(of_firmware).flatten()) {
        ports.retain(|earlier| earlier.name != port.name);
        ports.push(port);
    }
    ports
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_screen_is_not_among_the_kernels_ports() {
        assert_eq!(of_kernel("tty0 ttyAMA0\n"), [Port { name: "ttyAMA0".into(), speed: None }]);
    }

    #[test]
    fn the_named_ports_are_used_and_the_firmwares_only_beside_the_default() {
        let table = |address: u64, code: u8| [&[0; 44][..], &address.to_le_bytes(), &[0; 6], &[code]].concat();
        let at = |address| {
            [(0x3f8, "ttyS0"), (0x2f8, "ttyS1")].iter().find(|port| port.0 == address).map(|port| port.1.into())
        };
        for (words, spcr, expected) in [
            (DEFAULT_CONSOLE, vec![], "ttyS0 Some(B115200)"),
            (DEFAULT_CONSOLE, table(0x2f8, 6), "ttyS0 Some(B115200), ttyS1 Some(B57600)"),
            (DEFAULT_CONSOLE, table(0x3f8, 3), "ttyS0 Some(B9600)"),
            (DEFAULT_CONSOLE, table(0x999, 7), "ttyS0 Some(B115200)"),
            ("", table(0x2f8, 7), ""),
            ("console=ttyS1,57600n8", table(0x3f8, 7), "ttyS1 Some(B57600)"),
            ("console=ttyS0,115200 console=hvc0", table(0x2f8, 7), "ttyS0 Some(B115200), hvc0 None"),
            ("console=uart8250,io,0x2f8,115200n8 console=tty1 -- console=ttyS3", vec![], "ttyS1 Some(B115200)"),
        ] {
            let ports = choose(&format!("console=tty0 {words} quiet"), &spcr, at);
            assert_eq!(
                billet_api::text::list(ports.iter().map(|port| format!("{} {:?}", port.name, port.speed))),
                expected
            );
        }
    }
}
