//! Registry logins, from the file that `docker login` writes.

use std::collections::BTreeMap;

use data_encoding::BASE64;
use serde_json::Value;

use crate::config::Login;
use crate::release::DEFAULT_REGISTRY;

/// By `HOST[:PORT]`. An error says nothing of the contents.
pub fn from_docker_config(bytes: &[u8]) -> Result<BTreeMap<String, Login>, &'static str> {
    let (file, mut logins): (Value, _) = (serde_json::from_slice(bytes).unwrap_or_default(), BTreeMap::new());
    for (address, entry) in file["auths"].as_object().ok_or("it has no `auths`")? {
        let [username, password, auth] = ["username", "password", "auth"].map(|key| entry[key].as_str().unwrap_or(""));
        let joined = BASE64.decode(auth.as_bytes()).ok().and_then(|bytes| String::from_utf8(bytes).ok());
        let (username, password) =
            joined.as_ref().and_then(|both| both.split_once(':')).unwrap_or((username, password));
        if username.is_empty() {
            return Err("an entry in it has no user name");
        }
        logins.insert(host_of(address), Login { username: username.into(), password: password.into() });
    }
    Ok(logins)
}

/// The host that containerd talks to, from any of the ways in which login tools write a registry.
fn host_of(address: &str) -> String {
    let host =
        address.rsplit("://").next().and_then(|rest| rest.split('/').next()).unwrap_or_default().to_ascii_lowercase();
    if host.trim_start_matches("index.") == DEFAULT_REGISTRY.0 { DEFAULT_REGISTRY.1.into() } else { host }
}
