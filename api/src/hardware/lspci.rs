//! Reads the output of `lspci -nn`. That of `-n`, and what `-D`, `-k` and `-v` add, is taken too.

use super::kind_of_class;
use crate::identity::statement::Device;
use crate::input::{self, InputError, MAX_DUMP};

const MAX_DEVICES: usize = 8192;
/// Without `-v`, only its name tells what kind of USB controller a device is.
const USB_INTERFACES: [(&str, &str); 4] = [("UHCI", "00"), ("OHCI", "10"), ("EHCI", "20"), ("ENHANCED", "20")];

fn is_hex(text: &str, length: usize) -> bool {
    text.len() == length && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn is_id(text: &str) -> bool {
    text.split_once(':').is_some_and(|(vendor, model)| is_hex(vendor, 4) && is_hex(model, 4))
}

/// Such as `00:1f.2`, with a domain or without.
fn is_address(text: &str) -> bool {
    let Some((rest, function)) = text.rsplit_once('.') else { return false };
    let parts: Vec<&str> = rest.rsplitn(3, ':').collect();
    is_hex(function, 1) && parts.len() >= 2 && parts[..2].iter().all(|part| is_hex(part, 2))
}

fn device(address: &str, rest: &str) -> Option<Device> {
    let words = || rest.split_whitespace();
    let class =
        words().find_map(|word| Some(word.strip_suffix(':')?.trim_matches(['[', ']'])).filter(|w| is_hex(w, 4)))?;
    let id = words().map(|word| word.trim_matches(['[', ']'])).rfind(|word| is_id(word))?;
    let class = class.to_lowercase();
    let by_name =
        || USB_INTERFACES.iter().find(|(sign, _)| rest.to_uppercase().contains(sign)).map_or("30", |found| found.1);
    let given = rest.split_once("(prog-if ").and_then(|(_, after)| after.get(..2)).filter(|digits| is_hex(digits, 2));
    let interface = given.or((class == "0c03").then(by_name)).unwrap_or_default();
    let kind = kind_of_class(&class).unwrap_or_default().into();
    Some(Device { address: address.into(), id: id.to_lowercase(), kind, class: class + interface })
}

pub fn devices(file: &str, bytes: &[u8]) -> Result<Vec<Device>, InputError> {
    const ADVICE: &str = "give the output of `lspci -nn`";
    let mut devices = Vec::new();
    for (index, line) in input::decode_lossy(MAX_DUMP, file, bytes)?.lines().enumerate() {
        // Any other line is a detail of the device above, or a prompt that was copied along.
        let Some((address, rest)) = line.trim().split_once(' ').filter(|(first, _)| is_address(first)) else {
            continue;
        };
        let fault = |cause: String| InputError { line: Some(index + 1), ..InputError::new(file, address, cause) };
        devices.push(device(address, rest).ok_or_else(|| fault(format!("it lacks its class or its ID; {ADVICE}")))?);
        if devices.len() > MAX_DEVICES {
            return Err(fault(format!("the limit is {MAX_DEVICES} devices")));
        }
    }
    if devices.is_empty() {
        Err(InputError::new(file, "", format!("it lists no device; {ADVICE}")))
    } else {
        Ok(devices)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_of_a_line_gives_the_id_and_the_class() {
        for (text, expected) in [
            (
                "00:1f.2 SATA controller [0106]: Intel Corporation 82801IR [AHCI mode] [8086:2922] (rev 02)",
                "8086:2922 0106 storage",
            ),
            (
                "$ lspci -nn\r\n  0000:02:00.0 Ethernet controller [0200]: Device [8086:125C]\r\n",
                "8086:125c 0200 network",
            ),
            ("10000:e1:00.0 0108: 144d:a80a", "144d:a80a 0108 storage"),
            ("00:14.0 USB controller [0c03]: Intel Device [8086:54ed]", "8086:54ed 0c0330 USB"),
            ("00:1a.0 USB controller [0c03]: C610 USB Enhanced Host Controller [8086:8d2d]", "8086:8d2d 0c0320 USB"),
            (
                "00:1d.0 USB controller [0c03]: X [8086:2934] (prog-if 00 [UHCI])\n\tSubsystem: Y [1af4:1100]",
                "8086:2934 0c0300 USB",
            ),
            ("00:00.0 Host bridge [0600]: Intel Corporation [8086:29c0]", "8086:29c0 0600 "),
        ] {
            let found = devices("f", text.as_bytes()).unwrap();
            assert_eq!(crate::text::list(found.iter().map(|d| format!("{} {} {}", d.id, d.class, d.kind))), expected);
        }
        for (text, cause) in
            [("00:1f.2 SATA controller: Intel Corporation 82801IR", "lacks its class"), ("{}", "no device")]
        {
            assert!(devices("f", text.as_bytes()).unwrap_err().to_string().contains(cause), "{text}");
        }
    }
}
