//! What `cargo xtask` needs of the pinned inputs before there is an image to build.

use anyhow::{Result, bail};
use billet_image::inputs::{Inputs, Options};

fn of(arch: &str) -> Result<Inputs> {
    Inputs::pinned(&Options { arch: arch.parse().map_err(anyhow::Error::msg)?, ..Options::default() })
}

fn main() -> Result<()> {
    billet_files::clean_up_on_signals()?;
    let mut inputs = Inputs::pinned(&Options::default())?;
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<&str>>()[..] {
        ["lock", arch] => print!("{}", of(arch)?.refreshed_lock()?),
        ["pinned", arch, name] => println!("{}", of(arch)?.tools(&[name.into()])?.path(name).display()),
        ["cache"] => println!("{}", inputs.cache().display()),
        ["roots", ref driver_sets @ ..] => {
            for drivers in driver_sets {
                billet_image::prepare_root(&mut inputs, drivers.parse().map_err(anyhow::Error::msg)?)?;
            }
        }
        ["unpack", package, version] => {
            let unpack =
                |mut inputs: Inputs| inputs.follow(package, version).and_then(|()| inputs.tools(&[package.into()]));
            let cached = unpack(Inputs::pinned(&Options { offline: true, ..Options::default() })?);
            println!("{}", cached.or_else(|_| unpack(inputs))?.path(package).display());
        }
        _ => bail!(
            "usage: billet-inputs lock ARCH | pinned ARCH INPUT | cache | roots DRIVERS... | unpack CONDA-PACKAGE VERSION"
        ),
    }
    Ok(())
}
