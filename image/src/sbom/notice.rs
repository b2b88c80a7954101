//! What a package says of its own licence and source.

use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::cache;
use crate::inputs::unpack::{control_file, text};
use crate::inputs::{Inputs, Project};

#[derive(Default, Serialize, Deserialize)]
pub struct Notice {
    /// A Debian package's copyright file, or where that is.
    pub copyright: Option<String>,
    /// A conda package's.
    pub licence: Option<String>,
    pub source: Option<String>,
    pub homepage: Option<String>,
}

impl Notice {
    /// It is kept in the cache, because finding it takes unpacking.
    pub fn of(inputs: &mut Inputs, name: &str) -> Result<Self> {
        let pin = inputs.pin(name)?;
        if let Some(project) = Project::of_input(name).filter(|_| pin.archive.is_official()) {
            let home = format!("https://github.com/{}", project.repository());
            let source = Some(format!("The tag v{} of {home}", pin.version));
            // All six have this one.
            return Ok(Self { copyright: None, licence: Some("Apache-2.0".into()), source, homepage: Some(home) });
        }
        let folder = inputs.cache().join("notices-1");
        let kept = |inputs: &Inputs| anyhow::Ok(folder.join(&inputs.pin(name)?.sha256));
        if let Some(notice) = cache::read_note(&kept(inputs)?) {
            return Ok(notice);
        }
        let notice = Self::read(&inputs.fetch(name)?).with_context(|| format!("cannot read the licence of {name}"))?;
        cache::write_note(&kept(inputs)?, &notice).map(|()| notice)
    }

    fn read(archive: &Path) -> Result<Self> {
        if let Some(control) = control_file(archive)? {
            let field = |name: &str| control.get(name).with_context(|| format!("its control file has no {name}"));
            let (package, version) = (field("Package")?, field("Version")?);
            let source = control.get("Source").unwrap_or(package);
            let source = if source.contains('(') { source.into() } else { format!("{source} ({version})") };
            let parts = ["Built-Using", "Static-Built-Using"].into_iter().filter_map(|name| control.get(name));
            let parts: String = parts.map(|list| format!(", {list}")).collect();
            let copyright = text(archive, "data.tar", &format!("usr/share/doc/{package}/copyright"))?;
            return Ok(Self {
                copyright: copyright.or(Some(format!("See debian/copyright in the source package {source}."))),
                licence: None,
                source: Some(format!("Debian source packages: {source}{parts}")),
                homepage: control.get("Homepage").map(String::from),
            });
        }
        let Some(about) = text(archive, "info-", "info/about.json")? else { return Ok(Self::default()) };
        let about: Value = serde_json::from_str(&about)?;
        let field = |name: &str| about[name].as_str().map(String::from);
        let upstream = field("dev_url").or(field("home")).map(|url| format!(", from {url}")).unwrap_or_default();
        let source = Some(format!("Built by the recipe in the package's info/recipe{upstream}"));
        Ok(Self { copyright: None, licence: field("license"), source, homepage: field("home") })
    }
}
