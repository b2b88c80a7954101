//! The files of a release: `billet` with its agent and manual, the images, and their checksums.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use billet_files::Scratch;

use crate::cargo::{Workspace, output, run};
use crate::musl::{self, Arch};

const NAME: &str = concat!("billet-", env!("CARGO_PKG_VERSION"));

/// An archive that tells nothing of who made it, or when. `top` becomes the folder that holds `members`.
fn pack(archive: &Path, folder: &Path, members: &[&str], top: &str) -> Result<()> {
    let mut tar = Command::new("tar");
    tar.args(["--sort=name", "--mtime=@0", "--owner=0", "--group=0", "--numeric-owner", "--mode=u=rwX,go=rX"]);
    run(tar.arg(format!("--transform=s,^,{top}/,")).arg("-czf").arg(archive).arg("-C").arg(folder).args(members))
}

/// Makes the package in `out`. Returns its name, and a folder with what is in it.
pub fn package(workspace: &Workspace, arch: Arch, out: &Path) -> Result<(String, Scratch)> {
    let (billet, agent) = (musl::billet(workspace, arch)?, musl::agent(workspace, arch)?);
    fs::create_dir_all(out).with_context(|| format!("cannot create {}", out.display()))?;
    // A stale list must not vouch for a half-written set of files.
    let _ = fs::remove_file(out.join("SHA256SUMS"));
    let (stage, name) = (Scratch::inside(&workspace.target)?, format!("{NAME}-{}-linux.tar.gz", arch.machine()));
    let contents = ["CHANGELOG.md", "CONTRIBUTING.md", "LICENSE", "README.md", "SECURITY.md", "docs"];
    run(Command::new("cp")
        .arg("-R")
        .args(contents)
        .args([&billet, &agent])
        .arg(stage.path())
        .current_dir(&workspace.root))?;
    pack(&out.join(&name), stage.path(), &[&contents[..], &["billet", "billet-agent"]].concat(), NAME)?;
    Ok((name, stage))
}

/// There are images only for amd64, for which Kubernetes is pinned.
pub fn build(workspace: &Workspace, arch: Arch, out: &Path) -> Result<()> {
    let (package, stage) = package(workspace, arch, out)?;
    let (stage, mut names) = (stage.path(), vec![package]);
    let mut place = |name: String| {
        names.push(name.clone());
        out.join(name)
    };

    let images = [(NAME.to_owned(), "all"), (format!("{NAME}-virtual"), "virtual")];
    for (name, drivers) in images.into_iter().filter(|_| arch == Arch::Amd64) {
        let (image, mut build) = (stage.join(drivers), Command::new(stage.join("billet")));
        build.args(["image", "--drivers", drivers, "--out"]).arg(&image);
        output(build.env_remove("BILLET_AGENT"))?;
        run(Command::new("zstd")
            .arg("-qf")
            .arg(image.join("billet.img"))
            .arg("-o")
            .arg(place(format!("{name}.img.zst"))))?;
        fs::copy(image.join("billet.iso"), place(format!("{name}.iso")))?;
        fs::copy(image.join("sbom.spdx.json"), place(format!("{name}.spdx.json")))?;
        pack(&place(format!("{name}-netboot.tar.gz")), &image, &["manifest.json", "netboot"], &name)?;
    }
    let sums = output(Command::new("sha256sum").args(&names).current_dir(out))?;
    fs::write(out.join("SHA256SUMS"), sums)?;
    for path in names.iter().map(|name| out.join(name)) {
        println!("{:8.1} MB  {}", path.metadata()?.len() as f64 / 1e6, path.display());
    }
    Ok(())
}
