//! The option lists of DHCP and DHCPv6. They are read one by one, so that an odd option hides none of those after it.

use std::collections::BTreeMap;

use dhcproto::v4::borrowed::{DhcpOptionIterator, Message};

const OVERLOAD: u8 = 52;

/// The options of a DHCP message, by code.
#[derive(Default)]
pub struct Options(BTreeMap<u8, Vec<u8>>);

impl Options {
    /// With those that the `file` and `sname` fields hold in place of text.
    pub fn of(packet: &[u8]) -> Option<Self> {
        let mut options = Self::default();
        options.gather(Message::new(packet).ok()?.opts());
        let overload = options.get(OVERLOAD).first().copied().unwrap_or(0);
        for (bit, field) in [(1, 108..236), (2, 44..108)] {
            if overload & bit != 0 {
                options.gather(DhcpOptionIterator::new(packet.get(field)?));
            }
        }
        Some(options)
    }

    /// The options that are wrapped in another.
    pub fn within(bytes: &[u8]) -> Self {
        let mut options = Self::default();
        options.gather(DhcpOptionIterator::new(bytes));
        options
    }

    /// An option that appears more than once is the sum of its parts (RFC 3396).
    fn gather(&mut self, options: DhcpOptionIterator<'_>) {
        options.for_each(|option| self.0.entry(option.code().into()).or_default().extend(option.data()));
    }

    /// Empty if the option is absent.
    pub fn get(&self, code: u8) -> &[u8] {
        self.0.get(&code).map_or(&[], Vec::as_slice)
    }
}

/// A DHCPv6 option as it is sent.
pub fn option6(code: u16, body: &[u8]) -> Vec<u8> {
    [&code.to_be_bytes()[..], &u16::try_from(body.len()).unwrap_or(0).to_be_bytes(), body].concat()
}

/// The bodies of the DHCPv6 options with one code, up to the first option that is cut short.
pub fn options6(mut bytes: &[u8], wanted: u16) -> impl Iterator<Item = &[u8]> {
    let all = std::iter::from_fn(move || {
        let (&[a, b, c, d], rest) = bytes.split_first_chunk::<4>()?;
        let (body, rest) = rest.split_at_checked(u16::from_be_bytes([c, d]).into())?;
        bytes = rest;
        Some((u16::from_be_bytes([a, b]), body))
    });
    all.filter(move |(code, _)| *code == wanted).map(|(_, body)| body)
}
