//! A further path to a volume. It leads nowhere while the volume is not open, also under a release that has no volumes.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::{Context, Result, bail};
use billet_api::config::VOLUMES_FOLDER;

pub fn make(link: &Path, volume: &str) -> Result<()> {
    let (target, shown) = (Path::new(VOLUMES_FOLDER).join(volume), link.display());
    let folder = link.parent().context("the link has no folder")?;
    let draft = link.with_added_extension("billet-new");
    match fs::read_link(link) {
        Ok(old) if old == target => return Ok(()),
        Ok(old) if old.parent() == target.parent() => {}
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        // Only an empty folder can be removed in this way.
        _ if fs::remove_dir(link).is_ok() => {}
        _ => bail!("{shown} is not its link, because it has files on DATA; move them, or choose another path"),
    }
    let attempt = || {
        fs::create_dir_all(folder)?;
        let _ = fs::remove_file(&draft);
        symlink(&target, &draft)?;
        fs::rename(&draft, link)?;
        File::open(folder)?.sync_all()
    };
    attempt().with_context(|| format!("cannot make its link {shown}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_takes_the_place_of_nothing_but_an_empty_folder_or_another_volumes_link() {
        let top = tempfile::tempdir().unwrap();
        let at = |name: &str| top.path().join(name);
        fs::create_dir(at("empty")).unwrap();
        fs::create_dir_all(at("full/inner")).unwrap();
        fs::write(at("file"), "kept").unwrap();
        symlink("/volumes/old", at("ours")).unwrap();
        symlink(at("empty"), at("theirs")).unwrap();
        for (name, is_made) in
            [("theirs", false), ("full", false), ("file", false), ("new/deep", true), ("empty", true), ("ours", true)]
        {
            for _ in 0..2 {
                assert_eq!(make(&at(name), "db").is_ok(), is_made, "{name}");
                assert_eq!(fs::read_link(at(name)).is_ok_and(|target| target == Path::new("/volumes/db")), is_made);
            }
        }
        assert!(at("full/inner").exists() && fs::read(at("file")).unwrap() == b"kept");
    }
}
