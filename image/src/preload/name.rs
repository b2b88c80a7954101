//! The names of container images.

use std::fmt;
use std::str::FromStr;

use billet_api::config::Registry;
use billet_api::release::DEFAULT_REGISTRY;

/// `[REGISTRY/]REPOSITORY[:TAG][@DIGEST]`, filled in as container runtimes do.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Name {
    /// With its registry.
    repository: String,
    tag: Option<String>,
    pub digest: Option<String>,
}

impl FromStr for Name {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let (rest, digest) = name.split_once('@').map_or((name, None), |(rest, digest)| (rest, Some(digest)));
        let is_hash =
            |hash: &str| hash.len() == 64 && hash.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
        if digest.is_some_and(|digest| !digest.strip_prefix("sha256:").is_some_and(is_hash)) {
            return Err(format!("the digest in {name:?} is not sha256: and 64 of 0-9 and a-f"));
        }
        let (registry, rest) = match rest.split_once('/') {
            Some(("index.docker.io", rest)) => (DEFAULT_REGISTRY.0, rest),
            Some((first, rest)) if first.contains(['.', ':']) || first == "localhost" => (first, rest),
            _ => (DEFAULT_REGISTRY.0, rest),
        };
        let (path, tag) = rest.split_once(':').map_or((rest, None), |(path, tag)| (path, Some(tag)));
        let is_plain =
            |part: &str| !part.is_empty() && part.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
        if !path.split('/').chain(tag).all(is_plain) || registry == "*" {
            return Err(format!("{name:?} is not the name of an image"));
        }
        if path.contains(|c: char| c.is_ascii_uppercase()) {
            return Err(format!("no pod can name {name:?}, because its repository has capitals"));
        }
        let library = if registry == DEFAULT_REGISTRY.0 && !path.contains('/') { "library/" } else { "" };
        let repository = format!("{}/{library}{path}", registry.parse::<Registry>()?);
        Ok(Self { repository, tag: tag.map(String::from), digest: digest.map(String::from) })
    }
}

/// As the list of preloaded images has it. That gives each name's digest, so a tag is enough.
impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.tag, &self.digest) {
            (Some(tag), _) => write!(f, "{}:{tag}", self.repository),
            (None, Some(digest)) => write!(f, "{}@{digest}", self.repository),
            (None, None) => write!(f, "{}:latest", self.repository),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_completed_as_runtimes_do() {
        let hub = DEFAULT_REGISTRY.0;
        let digest = crate::oci::digest(b"");
        for (name, full) in [
            ("app".into(), format!("{hub}/library/app:latest")),
            ("team/app:1".into(), format!("{hub}/team/app:1")),
            ("index.docker.io/app:1".into(), format!("{hub}/library/app:1")),
            (format!("app@{digest}"), format!("{hub}/library/app@{digest}")),
            (format!("Images.test:5000/a/b:V1@{digest}"), "images.test:5000/a/b:V1".into()),
        ] {
            assert_eq!(name.parse::<Name>().unwrap().to_string(), full);
        }
        for name in ["", "a b", "../a", "a.test/", "a:", "App", "a@", "a@sha256:00"] {
            assert!(name.parse::<Name>().is_err(), "{name}");
        }
    }
}
