//! The text of `rucx info`, printed from its JSON.

use serde_json::Value;

/// With `comments_defaults`, a setting that nobody has set is printed as a comment.
pub(super) fn print(report: &Value, comments_defaults: bool) {
    let each = |list: &Value| list.as_array().cloned().unwrap_or_default();
    if let Some(version) = report["version"].as_str() {
        say!("rucx {version} for {}", text(&report["architecture"]));
    }
    for section in ["system", "context", "worker", "endpoint", "memory"] {
        if let Some(fields) = report.get(section) {
            say!("\n{}{}", section[..1].to_uppercase(), &section[1..]);
            print_fields(fields, 2, &["ruled_out"]);
            for (transport, why) in fields["ruled_out"].as_object().into_iter().flatten() {
                print_wrapped(&format!("  not {transport}: "), "    ", &text(why));
            }
        }
    }
    for domain in each(&report["domains"]) {
        say!("\nMemory domain: {}", text(&domain["name"]));
        print_fields(&domain, 2, &["name", "resources"]);
        for resource in each(&domain["resources"]) {
            let [transport, device] = ["transport", "device"].map(|name| text(&resource[name]));
            say!("\n  Transport: {transport}, device: {device}");
            print_fields(&resource, 4, &["transport", "device"]);
        }
    }
    for missing in each(&report["missing"]) {
        say!("\nNo transport {}: {}", text(&missing["transport"]), text(&missing["reason"]));
    }
    if let Some(reason) = report["cuda"]["unavailable"].as_str() {
        say!("\nNo CUDA: {reason}");
    } else if let Some(version) = report["cuda"]["version"].as_str() {
        say!("\nCUDA driver: {version}");
    }
    for gpu in each(&report["cuda"]["gpus"]) {
        say!("\n  GPU {}: {}", gpu["ordinal"], text(&gpu["name"]));
        print_fields(&gpu, 4, &["ordinal", "name"]);
    }
    for setting in each(&report["settings"]) {
        let field = |name: &str| text(&setting[name]);
        let shown = |lead: &str, name: &str| setting[name].as_str().map(|it| format!("{lead}{it}"));
        say!();
        print_wrapped("# ", "# ", &field("meaning"));
        print_wrapped("# Values: ", "#   ", &field("values"));
        let default = Some(field("default")).filter(|it| !it.is_empty()).unwrap_or("unset".into());
        let notes = [shown("; also read from ", "also"), shown("; set by ", "set_by")];
        say!("# Default: {default}{}", notes.into_iter().flatten().collect::<String>());
        let comment = if comments_defaults && setting["set_by"].is_null() { "# " } else { "" };
        say!("{comment}{}={}", field("name"), field("value"));
    }
}

fn print_fields(object: &Value, indent: usize, except: &[&str]) {
    let fields = object.as_object().into_iter().flatten();
    for (name, value) in fields.filter(|(name, _)| !except.contains(&name.as_str())) {
        let lead = format!("{:indent$}{:24}", "", name.replace('_', " ") + ": ");
        print_wrapped(&lead, &" ".repeat(lead.len()), &text(value));
    }
}

fn print_wrapped(lead: &str, continuation: &str, text: &str) {
    const WIDTH: usize = 100;
    let separator = if text.contains(". ") || !text.contains(", ") { ' ' } else { ',' };
    let mut line = lead.to_owned();
    for piece in text.split_inclusive(separator) {
        if line.len() > lead.len() && line.len() + piece.trim_end().len() > WIDTH {
            say!("{}", line.trim_end());
            line = continuation.to_owned() + piece.trim_start();
        } else {
            line += piece;
        }
    }
    say!("{line}");
}

fn text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Number(number) => number.as_u64().map_or(number.to_string(), count),
        Value::Array(items) if items.is_empty() => "none".into(),
        Value::Array(items) => items.iter().map(text).collect::<Vec<_>>().join(", "),
        Value::Object(fields) if fields.values().all(|value| value == 0) => "none".into(),
        Value::Object(fields) => {
            let field =
                |(name, value): (&String, _)| format!("{} {}", name.replace('_', " "), text(value));
            fields.iter().map(field).collect::<Vec<_>>().join(", ")
        }
        other => other.to_string(),
    }
}

/// `1000`, `64K`, or `unlimited` for more than any memory.
pub(crate) fn count(number: u64) -> String {
    let units = [(40, "T"), (30, "G"), (20, "M"), (10, "K")];
    match units.into_iter().find(|&(shift, _)| number > 0 && number.trailing_zeros() >= shift) {
        _ if number >= 1 << 62 => "unlimited".into(),
        Some((shift, unit)) => format!("{}{unit}", number >> shift),
        None => number.to_string(),
    }
}
