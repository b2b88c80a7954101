//! `modprobe [-q] [-a] [--] NAME...`

use anyhow::{Result, bail, ensure};
use billet_sys::modules::Index;

pub fn run(words: &[&str]) -> Result<()> {
    let (flags, names): (Vec<&str>, Vec<&str>) = words.iter().partition(|word| word.starts_with('-'));
    if let Some(flag) = flags.iter().find(|flag| !["--", "-a", "-b", "-q", "-s", "-v", "-va", "--quiet"].contains(flag))
    {
        bail!("{flag} is not supported; this modprobe only loads modules");
    }
    ensure!(!names.is_empty(), "name a module");
    let index = Index::open()?;
    names.iter().try_for_each(|name| index.require(name))
}
