//! What a host is sent beside its certificates: the HostConfigs that apply to it, and the Secrets that they name.

use billet_api::config::{HostConfig, Login, MAX_RESPONSE, RemoteConfig};
use billet_api::identity::record::Record;
use billet_api::input::InputError;
use k8s_openapi::api::core::v1::Secret;

use crate::crds::objects::{ByName, SECRETS};
use crate::rules::claim::Claims;

/// What a Secret holds for hosts, or why it is of no use to them. Neither says anything of its contents.
pub(crate) type Logins = Result<RemoteConfig, &'static str>;

pub(crate) fn logins(secret: &Secret) -> Logins {
    let value = |key: &str| {
        String::from_utf8_lossy(secret.data.as_ref().and_then(|data| data.get(key)).map_or(&[], |bytes| &bytes.0))
    };
    let mut provision = RemoteConfig::default();
    match secret.type_.as_deref() {
        Some("kubernetes.io/basic-auth") => {
            // A value that was made from a file is likely to end in a line break.
            let [username, password] =
                ["username", "password"].map(|key| value(key).trim_end_matches(['\r', '\n']).to_owned());
            provision.proxy_login = Some(Login { username, password });
        }
        Some("kubernetes.io/dockerconfigjson") => {
            provision.registry_logins =
                billet_api::enrol::logins::from_docker_config(value(".dockerconfigjson").as_bytes())?;
        }
        _ => return Err("its type is neither kubernetes.io/dockerconfigjson nor kubernetes.io/basic-auth"),
    }
    Ok(provision)
}

pub(crate) fn select<'a>(configs: &'a ByName<Result<HostConfig, InputError>>, host: &Record) -> Vec<&'a HostConfig> {
    HostConfig::select(configs.values().flatten(), host.name.as_str(), host.instance_group.as_deref())
}

pub(crate) fn claim(configs: &ByName<Result<HostConfig, InputError>>, host: &Record) -> Option<String> {
    Claims::of(configs.values().flatten(), host.name.as_str()).assigned
}

pub(crate) fn assemble(
    configs: &ByName<Result<HostConfig, InputError>>,
    secrets: &ByName<Logins>,
    host: &Record,
) -> Result<RemoteConfig, String> {
    let chosen = select(configs, host);
    let mut provision =
        RemoteConfig { layers: chosen.iter().map(|config| config.layer()).collect(), ..RemoteConfig::default() };
    provision
        .omissions
        .extend(configs.values().filter_map(|config| config.as_ref().err()).take(4).map(ToString::to_string));
    for name in chosen.iter().flat_map(|config| &config.secrets) {
        match secrets.get(&name.to_string()).unwrap_or(&Err("there is none of that name")) {
            Ok(logins) => {
                provision.registry_logins.extend(logins.registry_logins.clone());
                provision.proxy_login = logins.proxy_login.clone().or(provision.proxy_login);
            }
            Err(cause) => provision.omissions.push(format!("Secret {name} in {} is left out: {cause}", SECRETS)),
        }
    }
    match serde_json::to_vec(&provision).is_ok_and(|json| json.len() <= MAX_RESPONSE) {
        true => Ok(provision),
        false => {
            Err(format!("this host's HostConfigs and Secrets together are larger than {} KiB", MAX_RESPONSE / 1024))
        }
    }
}

#[cfg(test)]
mod tests {
    use billet_api::release::DEFAULT_REGISTRY;
    use data_encoding::BASE64;
    use serde_json::{Value, json};

    use super::*;
    use crate::rules::statement;

    fn secret(kind: &str, key: &str, value: &str) -> Logins {
        let object =
            json!({ "type": format!("kubernetes.io/{kind}"), "data": { key: BASE64.encode(value.as_bytes()) } });
        logins(&serde_json::from_value(object).unwrap())
    }

    fn provision(specs: &[(&str, Value)], secrets: &ByName<Logins>) -> Result<RemoteConfig, String> {
        let configs =
            specs.iter().map(|(name, spec)| ((*name).into(), HostConfig::from_spec(name, name, spec))).collect();
        assemble(&configs, secrets, &Record { instance_group: Some("edge".into()), ..statement(1, "a").into() })
    }

    #[test]
    fn a_host_gets_the_site_then_its_group_then_its_own_and_nobody_elses() {
        let specs = [
            ("1", json!({ "host": "a" })),
            ("2", json!({ "instanceGroup": "edge" })),
            ("3", json!({})),
            ("4", json!({ "host": "b", "secrets": ["theirs"] })),
            ("5", json!({ "instanceGroup": "core", "secrets": ["theirs"] })),
        ];
        let given = provision(&specs, &[("theirs".into(), secret("basic-auth", "password", "x"))].into()).unwrap();
        let origins = billet_api::text::list(given.layers.iter().map(|layer| &layer.origin));
        assert_eq!(origins, "HostConfig 3 (site), HostConfig 2 (instance group edge), HostConfig 1 (host a)");
        assert!(given.proxy_login.is_none() && given.omissions.is_empty());
        let huge = json!({ "config": "#".repeat(MAX_RESPONSE) });
        assert!(provision(&[("big", huge)], &ByName::new()).err().unwrap().contains("larger than 512 KiB"));
    }

    #[test]
    fn only_logins_leave_a_secret_and_a_fault_shows_nothing_of_one() {
        let auths = json!({ "auths": {
            format!("https://index.{}/v1/", DEFAULT_REGISTRY.0): { "auth": BASE64.encode(b"u:p:q") },
            "Mirror.test:5000/team": { "username": "v", "password": "w" },
        } });
        let secrets = [
            ("good", secret("dockerconfigjson", ".dockerconfigjson", &auths.to_string())),
            ("proxy", secret("basic-auth", "password", "x\n")),
            ("broken", secret("dockerconfigjson", ".dockerconfigjson", "\"hidden\"")),
            ("key", secret("tls", "tls.key", "hidden")),
        ];
        let spec = json!({ "secrets": ["good", "proxy", "broken", "key", "absent"] });
        let given = provision(&[("a", spec)], &secrets.map(|(name, logins)| (name.into(), logins)).into()).unwrap();
        assert_eq!(given.registry_logins[DEFAULT_REGISTRY.1].password, "p:q");
        assert_eq!((&*given.registry_logins["mirror.test:5000"].username, given.omissions.len()), ("v", 3));
        assert!(!serde_json::to_string(&given).unwrap().contains("hidden"));
        assert_eq!(given.proxy_login.unwrap().password, "x");
    }
}
