//! Loads the site's `kernel.modules`. One that is taken off the list stays until the next boot.

use std::convert::Infallible;

use anyhow::{Result, ensure};
use billet_sys::modules::Index;

use crate::model::channel::Input;
use crate::model::config::EffectiveConfig;

pub async fn run(mut configs: Input<EffectiveConfig>) -> Result<Infallible> {
    loop {
        let wanted = configs.latest().config.kernel.modules.clone();
        if !wanted.is_empty() {
            tokio::task::spawn_blocking(move || load(&wanted)).await??;
        }
        configs.changed().await;
    }
}

/// One that fails keeps no other from being loaded.
fn load(names: &[String]) -> Result<()> {
    let index = Index::open()?;
    let faults = names.iter().filter_map(|name| index.require(name).err());
    let faults: Vec<String> = faults.map(|error| format!("{error:#}")).collect();
    ensure!(faults.is_empty(), "kernel.modules: {}", faults.join("; "));
    Ok(())
}
