//! How containerd reaches registries: mirrors, authorities, logins and the proxy.

use std::collections::BTreeSet;

use anyhow::Result;
use billet_api::config::{Config, Login, Mirror, RegistrySettings, RemoteConfig};
use serde_json::{Value, json};

use super::images::{ADDRESS, PAUSE_REGISTRY};

/// The agent's own, which containerd looks in first.
pub const FOLDER: &str = "/etc/containerd/billet.d";
/// The usual folder is left to add-ons. Spegel, for one, moves away all that it finds there.
pub const OTHERS: &str = "/etc/containerd/certs.d";

/// The files below [`FOLDER`]. `preloaded` are the registries that the agent should be asked for first.
pub fn files(config: &Config, preloaded: &BTreeSet<&str>) -> Result<Vec<(String, String)>> {
    let own = format!("http://{ADDRESS}");
    let mut files =
        vec![(format!("{FOLDER}/{PAUSE_REGISTRY}/hosts.toml"), format!("server = \"{own}\"\n[host.\"{own}\"]\n"))];
    let settings_of = |name: &str| {
        config.registries.iter().find(|(registry, _)| registry.to_string() == name).map(|(_, settings)| settings)
    };
    let names: BTreeSet<String> =
        config.registries.keys().map(ToString::to_string).chain(preloaded.iter().map(|name| (*name).into())).collect();
    for name in names.iter().filter(|name| *name != PAUSE_REGISTRY) {
        let RegistrySettings { mirrors, ca } = settings_of(name).or(settings_of("*")).cloned().unwrap_or_default();
        let folder = format!("{FOLDER}/{}", if name == "*" { "_default" } else { name });
        // Where there is no hosts.toml, containerd takes a file of this name as Docker does.
        let ca_file = ca.as_ref().map(|_| format!("{folder}/ca.crt"));
        files.extend(ca_file.clone().zip(ca.map(|ca| ca.to_string())));
        let first = preloaded.contains(&**name).then(|| own.parse::<Mirror>().ok()).flatten();
        // containerd tries mirrors in the order of their tables, and refuses one that is there twice.
        let (mut seen, mut text) =
            (BTreeSet::new(), ca_file.iter().map(|file| format!("ca = \"{file}\"\n")).collect::<String>());
        for mirror in first.iter().chain(&mirrors).filter(|mirror| seen.insert(mirror.to_string())) {
            let mut host = toml::Table::from_iter([("capabilities".into(), vec!["pull", "resolve"].into())]);
            host.extend(
                ca_file
                    .clone()
                    .filter(|_| mirror.to_string().starts_with("https"))
                    .map(|file| ("ca".into(), file.into())),
            );
            // A path that begins with the API's own is whole, as that of a caching project in a larger registry.
            host.extend(mirror.path().starts_with("v2/").then(|| ("override_path".into(), true.into())));
            text += &toml::to_string(&json!({ "host": { mirror.to_string(): host } }))?;
        }
        files.extend((!seen.is_empty()).then(|| (format!("{folder}/hosts.toml"), text)));
    }
    Ok(files)
}

/// For the CRI plugin's `registry.configs`, which it looks up by the host that it talks to, be that a mirror.
pub fn logins(provision: &RemoteConfig) -> Value {
    let entry = |(host, login): (&String, &Login)| (host.clone(), json!({ "auth": login }));
    Value::Object(provision.registry_logins.iter().map(entry).collect())
}

pub fn proxy_environment(config: &Config, login: Option<&Login>) -> Vec<(String, String)> {
    let Some(mut url) = config.proxy.url.as_ref().map(ToString::to_string) else { return Vec::new() };
    if let Some(Login { username, password }) = login {
        let escape = |text: &str| text.bytes().map(|byte| format!("%{byte:02X}")).collect::<String>();
        url = url.replacen("://", &format!("://{}:{}@", escape(username), escape(password)), 1);
    }
    let ranges =
        config.cluster.pod_cidrs.iter().chain(&config.cluster.service_cidrs).filter(|range| range.prefix_len() > 0);
    let bypass = config.proxy.bypass.iter().map(ToString::to_string).chain(ranges.map(ToString::to_string));
    let bypass: Vec<String> = ["localhost".into(), config.cluster.domain()].into_iter().chain(bypass).collect();
    vec![("HTTP_PROXY".into(), url.clone()), ("HTTPS_PROXY".into(), url), ("NO_PROXY".into(), bypass.join(","))]
}

#[cfg(test)]
mod tests {
    use billet_api::config::Source;

    use super::*;

    fn config(body: &str) -> Config {
        Source::parse("f", format!("version = 1\n{body}").as_bytes()).unwrap().config().clone()
    }

    #[test]
    fn preloaded_images_come_before_the_mirrors_that_a_registry_would_have_had() {
        let config = config("registries.'*'.mirrors = ['https://z.test/v2/cache', 'https://a.test', 'https://a.test']");
        let files = files(&config, &["images.test"].into()).unwrap();
        let hosts = |folder: &str| {
            let (_, text) = files.iter().find(|(path, _)| *path == format!("{FOLDER}/{folder}/hosts.toml")).unwrap();
            assert_eq!(
                text.parse::<toml::Table>().unwrap()["host"]["https://z.test/v2/cache"]["override_path"],
                true.into()
            );
            text.lines().filter_map(|line| line.strip_prefix("[host.")).collect::<String>()
        };
        assert_eq!(hosts("_default"), r#""https://z.test/v2/cache"]"https://a.test"]"#);
        assert_eq!(hosts("images.test"), format!("\"http://{ADDRESS}\"]{}", hosts("_default")));
    }

    #[test]
    fn a_password_cannot_change_which_proxy_is_meant() {
        let config = config(
            "proxy = { url = 'http://p.test:3128', bypass = ['*.lan.test'] }\ncluster.pod_cidrs = ['10.244.0.0/16', '::/0']",
        );
        let environment = proxy_environment(&config, Some(&Login { username: "u".into(), password: "@/".into() }));
        assert_eq!(environment[1].1, "http://%75:%40%2F@p.test:3128");
        assert_eq!(environment[2].1, "localhost,cluster.local,lan.test,10.244.0.0/16");
    }
}
