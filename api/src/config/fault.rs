//! What the checks of a config's sections have in common.

/// The field at fault, and the cause.
pub(super) type Fault = (String, String);

pub(super) fn require(holds: bool, field: impl Into<String>, cause: impl FnOnce() -> String) -> Result<(), Fault> {
    if holds { Ok(()) } else { Err((field.into(), cause())) }
}

pub(super) fn within_limit(field: &str, count: usize, limit: usize) -> Result<(), Fault> {
    require(count <= limit, field, || format!("{count} entries are more than the limit of {limit}"))
}
