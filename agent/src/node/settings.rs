//! Gathers the site config from the image, the ESP and the kernel's command line.

use billet_api::config::{Layer, Source, kernel_arguments};
use billet_api::input::InputError;
use billet_disk::esp::CONFIG;

use super::state::State;
use super::{esp, status};
use crate::files;
use crate::init::Boot;

const BUILT_IN: &str = "the built-in config";
const ON_ESP: &str = "billet.toml on the ESP";

struct Sources<'a> {
    built_in: Option<&'a [u8]>,
    /// An error if the ESP cannot be read.
    esp: Result<Option<Vec<u8>>, String>,
    last_good: Option<Vec<u8>>,
    command_line: &'a str,
}

/// The sources that are in force, each with its origin, the earliest first.
#[derive(Default)]
pub struct Local(pub Vec<(&'static str, Source)>);

struct Outcome {
    local: Local,
    /// The ESP's file that is in force: today's, or the last good one.
    site_file: Option<Vec<u8>>,
    faults: Vec<String>,
}

pub fn load(boot: &Boot, state: &State) -> Local {
    let Outcome { local, site_file, mut faults } = resolve(Sources {
        built_in: boot.built_in_config.as_deref(),
        esp: esp::read(&boot.disk, CONFIG).map_err(|error| format!("{error:#}")),
        last_good: state.site_config(),
        command_line: &files::attribute("/proc/cmdline"),
    });
    faults.extend(state.set_site_config(site_file.as_deref()).err().map(|error| format!("{error:#}")));
    if !faults.is_empty() {
        status::problem("config", faults.join("; "));
    }
    local
}

impl Local {
    /// With `later` sources laid over these.
    pub fn with(&self, later: &[(&str, &Source)]) -> Result<Source, InputError> {
        Source::stack(
            &self.0.iter().map(|(origin, source)| (*origin, source)).chain(later.iter().copied()).collect::<Vec<_>>(),
        )
    }

    pub fn layers(&self) -> Vec<Layer> {
        self.0.iter().map(|(origin, source)| Layer { origin: (*origin).into(), text: source.to_text() }).collect()
    }
}

/// A source that is broken is passed over, and the others still count.
fn resolve(sources: Sources<'_>) -> Outcome {
    let (mut local, mut faults) = (Local::default(), Vec::new());
    let mut add = |origin: &'static str, source: Result<Source, InputError>| {
        let fitting = source.and_then(|source| local.with(&[(origin, &source)]).map(|_| source));
        fitting.map(|source| local.0.push((origin, source))).map_err(|error| error.to_string())
    };
    if let Some(bytes) = sources.built_in {
        faults.extend(add(BUILT_IN, Source::parse(BUILT_IN, bytes)).err());
    }
    let mut add_file = |file: Option<Vec<u8>>| {
        file.as_ref().map_or(Ok(()), |bytes| add(ON_ESP, Source::parse_part(ON_ESP, bytes))).map(|()| file)
    };
    let site_file = sources.esp.and_then(&mut add_file).unwrap_or_else(|fault| {
        let last_good = add_file(sources.last_good).ok().flatten();
        faults.push(format!(
            "{fault}; {}",
            if last_good.is_some() { "using the last good one" } else { "going on without it" }
        ));
        last_good
    });
    faults.extend(add(kernel_arguments::ORIGIN, Source::from_kernel_arguments(sources.command_line)).err());
    Outcome { local, site_file, faults }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn later_sources_win_and_a_broken_one_falls_back() {
        let named = |name: &str| Some(format!("version = 1\nnode.name = '{name}'").into_bytes());
        for (esp, last_good, command_line, name, kept, fault) in [
            (Ok(None), named("old"), "quiet", "image", None, ""),
            (Ok(named("new")), named("old"), "", "new", named("new"), ""),
            (Ok(named("new")), None, "billet.node.name=arg", "arg", named("new"), ""),
            (
                Ok(named("")),
                named("old"),
                "",
                "old",
                named("old"),
                "ESP:2: node.name: the name is empty; using the last good",
            ),
            (Ok(Some(vec![])), None, "", "image", None, "the file is empty; going on without it"),
            (Err("no ESP".into()), named("old"), "", "old", named("old"), "no ESP; using the last good one"),
            (Ok(named("new")), None, "billet.node.nmae=x", "new", named("new"), "did you mean `name`?"),
        ] {
            let outcome = resolve(Sources { built_in: named("image").as_deref(), esp, last_good, command_line });
            assert_eq!(
                (outcome.local.with(&[]).unwrap().config().node.name.as_ref().unwrap().as_str(), outcome.site_file),
                (name, kept)
            );
            assert!(
                outcome.faults.concat().contains(fault) && outcome.faults.is_empty() == fault.is_empty(),
                "{:?}",
                outcome.faults
            );
        }
    }
}
