//! JSON Schemas of the files that users write. They are derived from the types that read those files, so the
//! comment on such a type's field is what an editor shows.

use schemars::{JsonSchema, Schema, generate::SchemaSettings, transform::RecursiveTransform};
use serde_json::Value;

// Stands in for a string that `parse_duration` reads.
#[derive(JsonSchema)]
#[schemars(extend("pattern" = r"^\s*[0-9]|\$\{", "examples" = ["200ms", "10s", "5m", "7d"]))]
pub(crate) struct DurationText(#[expect(dead_code, reason = "only its schema is used")] String);

pub(crate) fn of<T: JsonSchema>() -> Value {
    let settings = SchemaSettings::draft07().with(|settings| settings.inline_subschemas = true);
    settings
        .with_transform(RecursiveTransform(drop_null))
        .into_generator()
        .into_root_schema_for::<T>()
        .to_value()
}

/// TOML has no null: a key that is optional is left out.
fn drop_null(schema: &mut Schema) {
    if let Some(Value::Array(values)) = schema.get_mut("enum") {
        values.retain(|value| !value.is_null());
    }
    if let Some(Value::Array(choices)) = schema.get_mut("anyOf") {
        choices.retain(|choice| choice["type"] != "null");
    }
    if let Some(Value::Array(types)) = schema.get("type")
        && let Some(other) = types.iter().find(|name| *name != "null")
    {
        schema.insert("type".into(), other.clone());
    }
}
