//! Gathers the site config from the image, the ESP or the boot medium, and the kernel's command line.

use billet_api::config::{Config, Layer, Source, kernel_arguments};
use billet_api::input::InputError;
use billet_disk::esp::CONFIG;
use billet_sys::boot::{Boot, Start};
use billet_sys::trust::secure_boot;
use billet_sys::{esp, files};

use crate::model::state::State;
use crate::model::status;

const BUILT_IN: &str = "the built-in config";
const ON_ESP: &str = "billet.toml on the ESP";
const ON_MEDIUM: &str = "the config from the boot medium";

struct Sources<'a> {
    built_in: Option<&'a [u8]>,
    origin: &'static str,
    /// An error if it cannot be read.
    file: Result<Option<Vec<u8>>, String>,
    last_good: Option<Vec<u8>>,
    command_line: &'a str,
    /// Whether only the built-in one may say whom to trust.
    is_guarded: bool,
}

#[derive(Default)]
pub struct Local {
    /// Those that are in force, each with its origin, the earliest first.
    sources: Vec<(&'static str, Source)>,
    /// Why others are not.
    pub faults: Vec<String>,
}

pub fn load(boot: &Boot, state: &State) -> Local {
    let (local, site_file) = gather(boot, state.site_config());
    let unsaved = state.set_site_config(site_file.as_deref()).err().map(|error| format!("{error:#}"));
    let faults: Vec<String> = local.faults.iter().cloned().chain(unsaved).collect();
    if !faults.is_empty() {
        status::problem("config", faults.join("; "));
    }
    local
}

/// For before there is a STATE.
pub fn peek(boot: &Boot) -> Local {
    gather(boot, None).0
}

/// For before there is a root.
pub fn early(built_in: Option<&[u8]>) -> Local {
    let command_line = &files::attribute("/proc/cmdline");
    resolve(Sources {
        built_in,
        origin: ON_MEDIUM,
        file: Ok(None),
        last_good: None,
        command_line,
        is_guarded: secure_boot::is_enforced(),
    })
    .0
}

fn gather(boot: &Boot, last_good: Option<Vec<u8>>) -> (Local, Option<Vec<u8>>) {
    let (origin, file) = match &boot.start {
        Start::Disk(disk) => (ON_ESP, esp::read(disk, CONFIG).map_err(|error| format!("{error:#}"))),
        Start::Live(live) => (ON_MEDIUM, join(&live.configs).map_err(|error| error.to_string())),
    };
    let (built_in, command_line) = (boot.built_in_config.as_deref(), &files::attribute("/proc/cmdline"));
    resolve(Sources { built_in, origin, file, last_good, command_line, is_guarded: secure_boot::is_enforced() })
}

/// Makes one file of the site's and the machine's own.
fn join(files: &[(String, Vec<u8>)]) -> Result<Option<Vec<u8>>, InputError> {
    let sources = files.iter().map(|(name, bytes)| Source::parse_part(name, bytes)).collect::<Result<Vec<_>, _>>()?;
    let all = Source::stack_parts(&files.iter().map(|(name, _)| name.as_str()).zip(&sources).collect::<Vec<_>>())?;
    Ok((!files.is_empty()).then(|| all.to_text().into_bytes()))
}

impl Local {
    fn named(&self) -> impl Iterator<Item = (&str, &Source)> {
        self.sources.iter().map(|(origin, source)| (*origin, source))
    }

    /// With `later` sources laid over these.
    pub fn with(&self, later: &[(&str, &Source)]) -> Result<Source, InputError> {
        Source::stack(&self.named().chain(later.iter().copied()).collect::<Vec<_>>())
    }

    pub fn config(&self) -> Config {
        self.with(&[]).map(|all| all.config().clone()).unwrap_or_default()
    }

    pub fn layers(&self) -> Vec<Layer> {
        self.named().map(|(origin, source)| Layer { origin: origin.into(), text: source.to_text() }).collect()
    }

    /// What an installed disk must have on its ESP, for its host to get the same config.
    pub fn for_esp(&self) -> Result<String, InputError> {
        Ok(Source::stack_parts(&self.named().filter(|(origin, _)| *origin != BUILT_IN).collect::<Vec<_>>())?.to_text())
    }
}

/// A source that is broken is passed over, and the others still count. Also returns the file that is in force:
/// today's, or the last good one.
fn resolve(sources: Sources<'_>) -> (Local, Option<Vec<u8>>) {
    let (mut local, mut faults, mut ignored) = (Local::default(), Vec::new(), Vec::new());
    let mut add = |origin: &'static str, source: Result<Source, InputError>| {
        let source = source.and_then(|source| match sources.is_guarded && origin != BUILT_IN {
            true => source.without_trust(origin).map(|(kept, keys)| {
                ignored.extend((!keys.is_empty()).then(|| format!("{} in {origin}", billet_api::text::list(keys))));
                kept
            }),
            false => Ok(source),
        });
        let fitting = source.and_then(|source| local.with(&[(origin, &source)]).map(|_| source));
        fitting.map(|source| local.sources.push((origin, source))).map_err(|error| error.to_string())
    };
    if let Some(bytes) = sources.built_in {
        faults.extend(add(BUILT_IN, Source::parse(BUILT_IN, bytes)).err());
    }
    let mut add_file = |file: Option<Vec<u8>>| {
        let origin = sources.origin;
        file.as_ref().map_or(Ok(()), |bytes| add(origin, Source::parse_part(origin, bytes))).map(|()| file)
    };
    let site_file = sources.file.and_then(&mut add_file).unwrap_or_else(|fault| {
        let last_good = add_file(sources.last_good).ok().flatten();
        faults.push(format!(
            "{fault}; {}",
            if last_good.is_some() { "using the last good one" } else { "going on without it" }
        ));
        last_good
    });
    faults.extend(add(kernel_arguments::ORIGIN, Source::from_kernel_arguments(sources.command_line)).err());
    faults.extend(ignored.iter().map(|keys| format!("under Secure Boot only the image may set {keys}")));
    (Local { faults, ..local }, site_file)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn later_sources_win_and_a_broken_one_falls_back() {
        let named = |name: &str| Some(format!("version = 1\nnode.name = '{name}'").into_bytes());
        for (file, last_good, command_line, name, kept, fault) in [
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
            let built_in = named("image");
            let (local, site_file) = resolve(Sources {
                built_in: built_in.as_deref(),
                origin: ON_ESP,
                file,
                last_good,
                command_line,
                is_guarded: false,
            });
            assert_eq!((local.config().node.name.unwrap().as_str(), site_file), (name, kept));
            let faults = local.faults.concat();
            assert!(faults.contains(fault) && faults.is_empty() == fault.is_empty(), "{faults}");
        }
    }

    #[test]
    fn under_secure_boot_an_unsigned_source_sets_only_the_way_to_others() {
        let key = |n: u8| billet_api::identity::SecretKey::for_server(&[n; 32]).public();
        let built_in = format!("version = 1\nenrol.server_keys = ['{}']", key(1));
        let file = format!(
            "version = 1\nenrol = {{ server_keys = ['{0}'], servers = ['https://a'] }}\nupdate.keys = ['{0}']\n\
             static_pods.a = 'kind: Pod'\nnode = {{ name = 'b', labels.c = 'd' }}\nnetwork.dns = ['192.0.2.1']",
            key(2)
        );
        let (built_in, file) = (Some(built_in.as_bytes()), Ok(Some(file.into_bytes())));
        let command_line = "billet.cluster.api_server=https://e";
        let (local, _) =
            resolve(Sources { built_in, origin: ON_ESP, file, last_good: None, command_line, is_guarded: true });
        let kept = format!(
            "version = 1\nenrol = {{ server_keys = ['{}'], servers = ['https://a'] }}\nnode.name = 'b'\n\
             network.dns = ['192.0.2.1']",
            key(1)
        );
        assert_eq!(&local.config(), Source::parse("kept", kept.as_bytes()).unwrap().config());
        assert!(
            local.faults[0].contains("enrol.server_keys, node.labels.c, static_pods.a, update.keys in billet.toml")
        );
        assert!(local.faults[1].contains("cluster.api_server in"));
    }

    #[test]
    fn an_installed_host_gets_the_config_that_it_had_before() {
        let file = |name: &str, body: &str| (name.to_owned(), format!("version = 1\n{body}").into_bytes());
        let built_in = Some(&b"version = 1\nnetwork.vlans.v = { id = 5, parent = 'eth0' }"[..]);
        let served = [file("site", "node.name = 'a'\nnetwork.vlans.v.mtu = 1400"), file("own", "node.name = 'b'")];
        let command_line = "ip=192.0.2.9::192.0.2.1:24::eth0:none billet.time.servers=t";
        let file = Ok(join(&served).unwrap());
        let (before, _) =
            resolve(Sources { built_in, origin: ON_MEDIUM, file, last_good: None, command_line, is_guarded: false });
        let file = Ok(Some(before.for_esp().unwrap().into_bytes()));
        let (after, _) =
            resolve(Sources { built_in, origin: ON_ESP, file, last_good: None, command_line: "", is_guarded: false });
        assert_eq!((after.config(), &after.faults, &before.faults), (before.config(), &vec![], &vec![]));
        assert_eq!(after.config().node.name.unwrap().as_str(), "b");
    }
}
