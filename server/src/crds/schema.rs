//! Turns the JSON Schema of a Rust type into the structural schema that a CRD must have.

use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde_json::{Map, Value, json};

/// The keywords that carry over as they are. `default` does not: the API server would store the defaults, and an
/// earlier release would then find fields that it refuses.
const KEPT: [&str; 11] = [
    "description",
    "enum",
    "maxItems",
    "maxLength",
    "maximum",
    "minLength",
    "minimum",
    "pattern",
    "required",
    "x-kubernetes-list-map-keys",
    "x-kubernetes-list-type",
];

pub fn of<T: JsonSchema>() -> Value {
    let settings = SchemaSettings::draft07().with(|settings| settings.inline_subschemas = true);
    structural(settings.into_generator().into_root_schema_for::<T>().as_value())
}

fn structural(schema: &Value) -> Value {
    let mut out = json!({});
    for keyword in KEPT {
        if let Some(value) = schema.get(keyword) {
            out[keyword] = value.clone();
        }
    }
    if schema["format"] == "cidr" {
        out["format"] = "cidr".into();
    }
    if let Some(value) = schema.get("const") {
        out["enum"] = json!([value]);
    }
    let types = schema["type"].as_array().map_or(std::slice::from_ref(&schema["type"]), Vec::as_slice);
    for name in types.iter().filter_map(Value::as_str) {
        if name == "null" {
            out["nullable"] = true.into();
        } else {
            out["type"] = name.into();
        }
    }
    for (name, field) in schema["properties"].as_object().into_iter().flatten() {
        out["properties"][name] = structural(field);
    }
    for keyword in ["items", "additionalProperties"] {
        if schema[keyword].is_object() {
            out[keyword] = structural(&schema[keyword]);
        }
    }
    for keyword in ["oneOf", "anyOf", "allOf"] {
        for variant in schema[keyword].as_array().into_iter().flatten() {
            add_variant(&mut out, &structural(variant));
        }
    }
    if out.get("type").is_none() && schema["type"] != "null" {
        out["x-kubernetes-preserve-unknown-fields"] = true.into();
    }
    out
}

/// A structural schema has no alternatives, so an enum takes the values and the fields of all its variants.
fn add_variant(all: &mut Value, variant: &Value) {
    for (keyword, value) in variant.as_object().unwrap_or(&Map::new()) {
        match (keyword.as_str(), &mut all[keyword]) {
            ("enum", Value::Array(values)) => values.extend(value.as_array().into_iter().flatten().cloned()),
            ("properties", Value::Object(fields)) => {
                for (name, field) in value.as_object().into_iter().flatten() {
                    add_variant(fields.entry(name).or_insert_with(|| json!({})), field);
                }
            }
            // These speak of one variant alone.
            ("description" | "required", _) => {}
            (_, own) => own.clone_from(value),
        }
    }
    if let Value::Object(keywords) = all {
        keywords.retain(|_, value| !value.is_null());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(JsonSchema)]
    #[serde(tag = "state")]
    #[expect(dead_code, reason = "only its schema is used")]
    enum Progress {
        /// Under way.
        Fetching {
            percent: u8,
        },
        Staged,
    }

    #[test]
    fn an_enum_becomes_one_object_and_a_free_value_is_kept_whole() {
        let properties = json!({
            "state": { "type": "string", "enum": ["Fetching", "Staged"] },
            "percent": { "type": "integer", "minimum": 0, "maximum": 255 },
        });
        assert_eq!(of::<Option<Progress>>(), json!({ "type": "object", "nullable": true, "properties": properties }));
        assert_eq!(of::<Value>(), json!({ "x-kubernetes-preserve-unknown-fields": true }));
    }
}
