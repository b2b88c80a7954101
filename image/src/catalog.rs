//! Which devices each module of the pinned kernel drives, and which modules the default image has.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use billet_api::hardware::{self, Aliases};
use billet_api::identity::statement::Facts;
use serde::{Deserialize, Serialize};

use crate::inputs::Inputs;
use crate::modules::{self, Kernel};
use crate::root::{self, Hardware, Recipe};
use crate::{cache, sha256};

#[derive(Default, Serialize, Deserialize)]
pub struct Catalog {
    pub aliases: Aliases,
    /// The path of each module that drives a device on PCI or USB.
    pub drivers: BTreeMap<String, String>,
    pub in_default_image: BTreeSet<String>,
    /// Drivers that it lacks on purpose, each with the reason.
    pub left_out: BTreeMap<String, String>,
}

/// What certain hosts need beyond the least that every image has.
#[derive(Default)]
pub struct Needs {
    pub modules: BTreeSet<String>,
    /// As their records name them.
    pub processors: BTreeSet<String>,
}

impl Catalog {
    pub fn get(inputs: &mut Inputs) -> Result<Self> {
        let note = |inputs: &Inputs| -> Result<_> {
            let key = [&inputs.pin("linux")?.sha256, root::RECIPE, include_str!("catalog.rs")].concat();
            Ok(inputs.cache().join("catalogs").join(sha256(key.as_bytes())))
        };
        if let Some(catalog) = cache::read_note(&note(inputs)?) {
            return Ok(catalog);
        }
        let unpacked = inputs.tools(&["linux".into()])?;
        billet_files::note!("Reading the kernel's modules; later runs reuse that");
        let catalog = Self::build(&Kernel::open(&unpacked)?, &Recipe::of(inputs, Hardware::All)?)?;
        cache::write_note(&note(inputs)?, &catalog)?;
        Ok(catalog)
    }

    fn build(kernel: &Kernel, recipe: &Recipe) -> Result<Self> {
        let (mut catalog, mut needs) = (Self::default(), BTreeMap::new());
        for (name, path) in &kernel.modules {
            let info = kernel.read(path)?.info;
            let aliases = || info.iter().filter(|(key, _)| key == "alias").map(|(_, alias)| alias);
            if aliases().any(|alias| alias.starts_with("pci:") || alias.starts_with("usb:")) {
                catalog.drivers.insert(name.clone(), path.clone());
            }
            for alias in aliases().filter(|alias| alias.starts_with("pci:") || alias.starts_with("virtio:")) {
                catalog.aliases.entry(name.clone()).or_default().push(alias.clone());
            }
            needs.insert(name, modules::dependencies(&info));
        }
        let [.., listed] = recipe.modules.lists(&[]);
        let mut pending = kernel.select(&listed)?;
        while let Some(name) = pending.pop() {
            if let Some(more) = needs.remove(&name) {
                pending.extend(more);
                catalog.in_default_image.insert(name);
            }
        }
        for (reason, names) in &recipe.modules.left_out {
            catalog.left_out.extend(names.iter().map(|name| (name.replace('-', "_"), reason.clone())));
        }
        Ok(catalog)
    }

    /// Adds what one host needs, as far as the default image has it. Anything else is for `image.modules`.
    pub fn add_needs(&self, facts: &Facts, needs: &mut Needs) -> Result<()> {
        let own = facts.hardware.as_ref().context("it lists no drivers; get it anew from the host, on this release")?;
        let unserved = facts.devices_without_driver.iter().flat_map(|device| hardware::drivers(&self.aliases, device));
        let modules = own.modules.split(' ').chain(unserved).flat_map(|name| [name, companion(name)]);
        needs.modules.extend(modules.filter(|name| self.in_default_image.contains(*name)).map(String::from));
        needs.processors.insert(own.processor.clone());
        Ok(())
    }
}

/// A module without which another is of no use, though it takes no device of its own until that one has made it.
fn companion(module: &str) -> &str {
    match module {
        "mlx4_core" => "mlx4_en",
        "ipmi_si" | "ipmi_ssif" => "ipmi_devintf",
        "r8169" => "realtek",
        "tg3" => "broadcom",
        _ if module.starts_with("sdhci") => "mmc_block",
        _ => module,
    }
}
