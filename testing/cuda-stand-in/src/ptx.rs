//! Reads a kernel's signature from PTX.

/// The size of each parameter, or `None` if the text has no such kernel.
pub(crate) fn parameter_sizes(ptx: &str, kernel: &str) -> Option<Vec<usize>> {
    let (_, rest) = ptx.split_once(&format!(".entry {kernel}("))?;
    let (list, _) = rest.split_once(')')?;
    list.split(',').filter(|parameter| !parameter.trim().is_empty()).map(size).collect()
}

/// Of `.param .u32 name` or `.param .align 8 .b8 name[24]`.
fn size(parameter: &str) -> Option<usize> {
    let bits = parameter.split_whitespace().find_map(|word| {
        word.strip_prefix('.')?.strip_prefix(['b', 'f', 's', 'u'])?.parse::<usize>().ok()
    })?;
    let count = match parameter.split_once('[') {
        Some((_, count)) => count.trim().strip_suffix(']')?.parse().ok()?,
        None => 1,
    };
    Some(bits / 8 * count)
}
