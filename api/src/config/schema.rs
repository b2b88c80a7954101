//! The JSON Schema of the site config, for editors. It knows keys and types; the checks know the rest.

use std::borrow::Cow;

use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde_json::{Value, json};

use super::firewall::{Ports, Sender};
use super::network::LinksSchema;
use super::{
    Bypass, Certificates, Config, Endpoint, HostPort, Link, LinkName, LinkRef, LinkSelector, Mac, Mirror, PciPath,
    Peer, Registry, RootPath, Size, Subnet, Sysctls, VERSION,
};
use crate::identity::PublicKey;
use crate::labels::Taint;
use crate::mesh::WireGuardKey;
use crate::name::{DnsName, HostName};
use crate::trust::{Bytes, Digest};
use crate::version::Version;

/// For the types that read themselves.
macro_rules! described {
    ($($($type:ty),+ => |$generator:pat_param| $schema:tt;)*) => { $($(
        impl JsonSchema for $type {
            fn inline_schema() -> bool {
                true
            }

            fn schema_name() -> Cow<'static, str> {
                stringify!($type).into()
            }

            fn json_schema($generator: &mut SchemaGenerator) -> Schema {
                json_schema!($schema)
            }
        }
    )+)* };
}

described! {
    Bypass, Bytes, Certificates, Digest, DnsName, Endpoint, HostName, LinkName, Mac, Mirror, PciPath, Peer, PublicKey,
    Registry, RootPath, Sender, Subnet, Taint, HostPort, Version, WireGuardKey => |_| { "type": "string" };
    Ports, Size => |_| { "type": ["integer", "string"] };
    Sysctls => |_| { "type": "object" };
    LinkRef => |all| { "anyOf": [{ "type": "string" }, all.subschema_for::<LinkSelector>()] };
    LinksSchema => |all| {
        "type": ["array", "object"],
        "items": all.subschema_for::<Link>(),
        "additionalProperties": all.subschema_for::<Link>(),
    };
}

/// In draft 7, which the editors of TOML read.
pub fn generate() -> Value {
    // TOML has no null, so an editor must not offer one.
    let drop_null = RecursiveTransform(|schema: &mut Schema| {
        if schema.get("default").is_some_and(|value| value.is_null() || value.is_object()) {
            schema.remove("default");
        }
    });
    let generator = SchemaSettings::draft07().with_transform(drop_null).into_generator();
    let mut schema = generator.into_root_schema_for::<Config>().to_value();
    (schema["title"], schema["required"]) = (json!("Billet site config"), json!(["version"]));
    schema["properties"]["version"] = json!({ "description": "The format's version.", "const": VERSION });
    schema
}
