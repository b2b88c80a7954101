//! `billet config show`: each value of a host's config, and where it comes from.

use anyhow::{Context, Result, ensure};
use billet_api::config::{Layer, RemoteConfig, Setting, Source};
use billet_api::input::InputError;
use billet_api::text;
use billet_server::client::config_sources;
use billet_server::client::config_sources::Sources;
use billet_server::client::review::Review;
use serde_json::json;

use crate::{ClusterArgs, io};

pub fn run(cluster: &ClusterArgs, host: &str, as_json: bool) -> Result<()> {
    let Sources { report, layers, secrets, mut faults } = cluster.with(async |cluster| {
        let entries = Review::read_about(cluster, host).await?.entries();
        let record =
            entries.into_iter().filter(|entry| entry.has_host && entry.name == host).find_map(|entry| entry.record);
        config_sources::sources(
            cluster,
            &record.with_context(|| format!("no approved host is called {host}; see `billet host list`"))?,
        )
        .await
    })?;
    let local = report.iter().flat_map(|report| &report.local);
    let local = local.map(|Layer { origin, text }| (origin, Source::parse_part(origin, text.as_bytes())));
    let mut sources: Vec<(&str, Source)> = Vec::new();
    for (origin, source) in local.chain(layers.iter().map(|layer| (&layer.origin, layer.parse_remote()))) {
        faults.extend(source.map(|source| sources.push((origin, source))).err());
    }
    let sources: Vec<(&str, &Source)> = sources.iter().map(|(origin, source)| (*origin, source)).collect();
    faults.extend(sources.iter().filter_map(|(origin, source)| source.check_static_pods(origin).err()));
    // Without the host's own sources, what seems to be missing may not be.
    faults.extend(if report.is_some() { Source::stack(&sources) } else { Source::stack_parts(&sources) }.err());
    faults.extend(Source::check_strictly(&sources, None).err());
    let settings = Source::settings(&sources);

    let digest = RemoteConfig { layers: layers.clone(), ..RemoteConfig::default() }.digest();
    let in_force = report.as_ref().is_some_and(|report| report.in_force == digest);
    let complaint = report.as_ref().and_then(|report| report.fault.as_deref());
    let faults: Vec<String> = faults.iter().map(InputError::to_string).collect();
    if as_json {
        let document = json!({ "name": host, "settings": settings, "secrets": secrets, "inForce": in_force, "hostFault": complaint, "faults": faults });
        io::json(&document);
    } else {
        io::print(&table(&settings));
        secrets.iter().for_each(|name| say!("# with the Secret {name}"));
    }
    match (&report, complaint) {
        (None, _) => io::remark("note", "the host has not called since its approval, so its own sources are not shown"),
        (_, Some(complaint)) => io::remark("warning", &format!("the host says: {complaint}")),
        (_, None) if !in_force => io::remark("note", "the host has not taken this up yet"),
        _ => {}
    }
    ensure!(faults.is_empty(), "{}", faults.join("; "));
    Ok(())
}

fn table(settings: &[Setting]) -> String {
    let left = |setting: &Setting| {
        // A certificate would fill the screen.
        let value = setting
            .value
            .as_str()
            .filter(|text| text.contains('\n'))
            .map(|text| format!("({} lines)", text.lines().count()));
        text::plain(&format!("{} = {}", setting.key, value.unwrap_or_else(|| setting.value.to_string())))
    };
    let width = settings.iter().map(|setting| left(setting).len()).filter(|width| *width <= 72).max().unwrap_or(0);
    settings.iter().map(|setting| format!("{:width$}  # {}\n", left(setting), text::plain(&setting.source))).collect()
}
