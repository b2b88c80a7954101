//! Lists of domain names as DHCP and router advertisements encode them (RFC 1035, 4.1.4).

use billet_api::name::DnsName;

/// The most search domains that are taken from one source.
pub const MAX_NAMES: usize = 6;

/// Reads names up to the first fault. One that is not a plain host name is left out.
pub fn parse(list: &[u8]) -> Vec<DnsName> {
    let (mut names, mut start) = (Vec::new(), 0);
    while let Some((name, next)) = read(list, start).filter(|_| names.len() < MAX_NAMES) {
        names.extend(name.parse().ok());
        start = next;
    }
    names
}

/// A name, and where the next begins.
fn read(list: &[u8], start: usize) -> Option<(String, usize)> {
    let (mut name, mut at, mut floor, mut next) = (String::new(), start, start, None);
    while name.len() <= 255 {
        match *list.get(at)? {
            0 => return Some((name, next.unwrap_or(at + 1))),
            length @ 1..64 => {
                let end = at + 1 + usize::from(length);
                name = format!("{name}{}.", String::from_utf8_lossy(list.get(at + 1..end)?));
                at = end;
            }
            high @ 0xc0.. => {
                next = next.or(Some(at + 2));
                // Each pointer must lead further back, so none can loop.
                floor = Some(usize::from(u16::from_be_bytes([high & 0x3f, *list.get(at + 1)?])))
                    .filter(|to| *to < floor)?;
                at = floor;
            }
            _ => return None,
        }
    }
    None
}

#[cfg(test)]
mod tests {
    #[test]
    fn lists_are_read_up_to_the_first_fault() {
        for (list, names) in [
            (&b"\x03eng\x07Example\x00\x04shop\xc0\x04"[..], "eng.example, shop.example"),
            (b"\x01a\x00\x00\x00\x00", "a"),
            (b"\x03a\nb\x00\x01c\x00", "c"),
            (b"\x01a\x00\x01b\xc0\x03", "a"),
            (b"\x01a\x00\x09b", "a"),
            (&b"\x01a\x00".repeat(99), "a, a, a, a, a, a"),
        ] {
            assert_eq!(billet_api::text::list(super::parse(list)), names);
        }
    }

    #[test]
    fn fuzz_no_list_crashes_or_stalls_the_parser() {
        billet_fuzz::run_on_packets(&[b"\x03eng\x07example\x00\x04shop\xc0\x04\xc0\x0d".into()], |list| {
            let names = super::parse(list);
            assert!(names.len() <= super::MAX_NAMES);
            !names.is_empty()
        });
    }
}
