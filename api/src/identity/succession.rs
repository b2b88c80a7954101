//! How a host comes to trust a new server key or release key: a key that it trusts names its successors, and retires.
//!
//! A key signs once and is not among its successors. So an old statement is worthless to a host that has moved on, and
//! neither clocks nor serial numbers are needed.

use data_encoding::BASE64;
use serde::{Deserialize, Serialize};

use crate::identity::{PublicKey, SecretKey};

/// The longest chain that is kept and read.
pub const MAX_CHAIN: usize = 256;
const DOMAIN: &[u8] = b"billet key succession v1\0";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Succession {
    pub by: PublicKey,
    /// All that are trusted from now on.
    pub keys: Vec<PublicKey>,
    signature: String,
}

fn message(keys: &[PublicKey]) -> Vec<u8> {
    DOMAIN.iter().copied().chain(keys.iter().flat_map(PublicKey::to_spki)).collect()
}

impl Succession {
    pub fn sign(by: &SecretKey, keys: &[PublicKey]) -> Self {
        Self { by: by.public(), keys: keys.into(), signature: BASE64.encode(&by.sign(&message(keys))) }
    }

    fn is_valid(&self) -> bool {
        let signature = BASE64.decode(self.signature.as_bytes()).ok().and_then(|bytes| bytes.try_into().ok());
        !self.keys.is_empty()
            && !self.keys.contains(&self.by)
            && signature.is_some_and(|signature| self.by.signed(&message(&self.keys), &signature))
    }
}

/// The keys to trust after reading a chain, oldest first. Anyone may have sent it.
pub fn follow<'a>(trusted: &'a [PublicKey], chain: &'a [Succession]) -> &'a [PublicKey] {
    let step = |held: &'a [PublicKey], next: &'a Succession| {
        if held.contains(&next.by) && next.is_valid() { &next.keys[..] } else { held }
    };
    chain.iter().take(MAX_CHAIN).fold(trusted, step)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn keys(numbers: &[u8]) -> Vec<PublicKey> {
        numbers.iter().map(|n| SecretKey::for_server(&[*n; 32]).public()).collect()
    }

    fn step(by: u8, to: &[u8]) -> Succession {
        Succession::sign(&SecretKey::for_server(&[by; 32]), &keys(to))
    }

    #[test]
    fn a_host_catches_up_from_wherever_it_fell_asleep() {
        let chain = [step(1, &[2, 9]), step(2, &[3, 9]), step(9, &[4])];
        for held in [&[1][..], &[2, 9], &[3, 9], &[4], &[7, 9]] {
            assert_eq!(follow(&keys(held), &chain), keys(&[4]), "{held:?}");
        }
        assert_eq!(follow(&keys(&[7]), &chain), keys(&[7]));
    }

    #[test]
    fn nothing_but_a_trusted_key_that_retires_moves_a_host() {
        let edited = Succession { keys: keys(&[6]), ..step(3, &[4]) };
        let borrowed = Succession { by: keys(&[3])[0], ..step(6, &[5]) };
        for forged in [step(2, &[6]), step(3, &[3, 6]), step(3, &[]), edited, borrowed] {
            assert_eq!(follow(&keys(&[3, 9]), &[step(1, &[2, 9]), forged]), keys(&[3, 9]));
        }
    }
}
