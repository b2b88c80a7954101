//! What `cargo xtask` needs of the pinned inputs before there is an image to build.

use anyhow::{Result, bail};
use billet_image::inputs::{Inputs, Options};

fn main() -> Result<()> {
    let mut inputs = Inputs::pinned(&Options::default())?;
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<&str>>()[..] {
        ["lock"] => print!("{}", inputs.refreshed_lock()?),
        ["unpack", package, version] => {
            inputs.follow(package, version)?;
            println!("{}", inputs.tools(&[package.into()])?.path(package).display());
        }
        _ => bail!("usage: billet-inputs lock | billet-inputs unpack CONDA-PACKAGE VERSION"),
    }
    Ok(())
}
