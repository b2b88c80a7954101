//! Serves a folder of releases. Anyone may read what is signed there, and approved hosts the large files too.

use std::fs::File;
use std::io::{Seek, SeekFrom};

use billet_api::release::signed::{BLOBS, CHANNELS, KEYS_FILE, RELEASES};
use billet_wire::Document;
use http_body_util::BodyExt;
use hyper::StatusCode;
use hyper::header::HeaderValue;

use super::router::Body;
use super::service::{Caller, Refused, Service, not_approved};

/// Whether a path is one that a folder of releases has, and if so whether it is a large file's.
fn is_large(path: &str) -> Option<bool> {
    let is_plain =
        |name: &str| !name.starts_with('.') && name.bytes().all(|b| b.is_ascii_alphanumeric() || b"-._".contains(&b));
    match path.split_once('/') {
        None => (path == KEYS_FILE).then_some(false),
        Some((RELEASES | CHANNELS, name)) => (is_plain(name) && name.ends_with(".json")).then_some(false),
        Some((BLOBS, name)) => (name.len() == 64 && name.bytes().all(|byte| byte.is_ascii_hexdigit())).then_some(true),
        Some(_) => None,
    }
}

pub fn get(
    service: &Service,
    caller: &Caller,
    path: &str,
    range: Option<&HeaderValue>,
) -> Result<(StatusCode, Body), Refused> {
    let missing = |cause: &str| Refused(StatusCode::NOT_FOUND, cause.into());
    let folder = service.settings.releases.as_ref().ok_or_else(|| missing("`billet serve` runs without --releases"))?;
    if is_large(path).ok_or_else(|| missing("there is no such file"))? && !service.view.knows(caller.key) {
        return Err(not_approved());
    }
    let mut file = File::open(folder.join(path)).map_err(|error| missing(&error.to_string()))?;
    let whole = file.metadata().map_err(anyhow::Error::from)?.len();
    let asked =
        range.and_then(|text| http_range_header::parse_range_header(text.to_str().ok()?).ok()?.validate(whole).ok());
    let (status, size) = match asked.as_deref().filter(|_| whole > 0) {
        Some([range]) => {
            file.seek(SeekFrom::Start(*range.start())).map_err(anyhow::Error::from)?;
            (StatusCode::PARTIAL_CONTENT, range.end() + 1 - range.start())
        }
        _ => (StatusCode::OK, whole),
    };
    Ok((status, Document::from_reader("", size, file).boxed_unsync()))
}

#[cfg(test)]
mod tests {
    #[test]
    fn nothing_else_in_or_near_the_folder_is_served() {
        let blob = format!("blobs/{}", "0a".repeat(32));
        assert_eq!(
            ["keys.json", "releases/1.2.0-rc.1.json", &blob].map(super::is_large),
            [Some(false), Some(false), Some(true)]
        );
        for path in
            ["release.key", "../keys.json", "/etc/passwd", "releases/../a.json", "releases/%2e.json", "blobs/a", ""]
        {
            assert_eq!(super::is_large(path), None, "{path}");
        }
    }
}
