//! `rucx indexer` on files that are written byte by byte, and the indexer's benchmarks.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};

use crate::{Outcome, RUCX, rucx};

/// A tensor's name, type, shape and bytes.
type Entry = (&'static str, &'static str, Vec<usize>, Vec<u8>);

fn safetensors(attributes: Value, tensors: &[Entry]) -> Vec<u8> {
    let (mut header, mut data) = (json!({}), Vec::<u8>::new());
    if !attributes.is_null() {
        header["__metadata__"] = attributes;
    }
    for (name, dtype, shape, bytes) in tensors {
        let offsets = [data.len(), data.len() + bytes.len()];
        header[name] = json!({"dtype": dtype, "shape": shape, "data_offsets": offsets});
        data.extend(bytes);
    }
    let header = header.to_string();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat()
}

fn integers(name: &'static str, shape: &[usize], values: &[i32]) -> Entry {
    (name, "I32", shape.into(), values.iter().flat_map(|value| value.to_le_bytes()).collect())
}

fn scratch_folder() -> PathBuf {
    let name = format!("{}-{}", rucx_testkit::test_name().replace(':', "-"), std::process::id());
    let folder = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(name);
    fs::create_dir_all(&folder).unwrap();
    folder
}

/// Runs the command on `input`, and returns the file that it wrote, if any.
fn select(input: &[u8]) -> (Outcome, Option<Vec<u8>>) {
    select_with(&[], input)
}

fn select_with(flags: &[&str], input: &[u8]) -> (Outcome, Option<Vec<u8>>) {
    let folder = scratch_folder();
    fs::write(folder.join("in"), input).unwrap();
    let outcome =
        Outcome::of(rucx("indexer --input in --output out").args(flags).current_dir(&folder));
    let output = fs::read(folder.join("out")).ok();
    fs::remove_dir_all(folder).unwrap();
    (outcome, output)
}

fn outputs(input: &[u8]) -> Vec<(String, String, Vec<usize>, Vec<u8>)> {
    let (outcome, file) = select(input);
    assert_eq!(outcome.success(), "");
    let file = file.unwrap();
    let tensors = ::safetensors::SafeTensors::deserialize(&file).unwrap().tensors().into_iter();
    let mut tensors: Vec<_> = tensors
        .map(|(name, view)| {
            (name, view.dtype().to_string(), view.shape().into(), view.data().into())
        })
        .collect();
    tensors.sort();
    tensors
}

fn owned((name, dtype, shape, bytes): Entry) -> (String, String, Vec<usize>, Vec<u8>) {
    (name.into(), dtype.into(), shape, bytes)
}

fn vendors_example() -> Vec<Entry> {
    vec![
        ("q", "F8_E4M3", vec![2, 4, 64, 128], vec![0x38; 512 * 128]),
        ("k", "F8_E4M3", vec![2, 8, 1, 128], vec![0x38; 16 * 128]),
        ("w", "F32", vec![2, 4, 64], 0.01f32.to_le_bytes().repeat(512)),
        ("q_descale", "F32", vec![2, 4, 64], 1f32.to_le_bytes().repeat(512)),
        ("k_descale", "F32", vec![2, 8, 1], 1f32.to_le_bytes().repeat(16)),
    ]
}

#[test]
fn a_file_with_no_attributes_gets_the_defaults() {
    let row: Vec<_> = (0..2048).map(|at| if at < 8 { at } else { -1 }).collect();
    let expected = integers("sparse_indices", &[2, 4, 1, 2048], &row.repeat(8));
    assert_eq!(outputs(&safetensors(Value::Null, &vendors_example())), [owned(expected)]);
}

#[test]
fn cuda_writes_the_same_file_as_the_cpu() {
    let input = safetensors(json!({"return_value": "1"}), &vendors_example());
    if let Err(error) = rucx_indexer::Gpu::open(0) {
        rucx_testkit::skip!(hardware: error, "an NVIDIA GPU");
    }
    let (outcome, file) = select_with(&["--gpu", "0"], &input);
    assert_eq!(outcome.success(), "");
    assert_eq!(file, select(&input).1);
}

#[test]
fn cuda_refuses_another_mode_and_a_gpu_that_is_not_there() {
    for (mode, cause) in [("2", "quant_mode is 2, expected 1"), ("1", "gpu 999 cannot be opened")] {
        let input = safetensors(json!({"quant_mode": mode}), &vendors_example());
        let (outcome, file) = select_with(&["--gpu", "999"], &input);
        outcome.assert_fails(1, cause);
        assert_eq!(file, None);
    }
}

#[test]
fn attributes_and_optional_tensors_take_effect_at_any_alignment() {
    let one = [0x00, 0x3C];
    let keys = (0..32).flat_map(|key| [key; 128]).collect();
    let attributes = json!({
        "topk": "4", "quant_mode": "2", "mask_mode": "3", "cmp_ratio": "2", "layout_q": "TND",
        "layout_k": "PA_BSND", "return_value": "1", "format": "pt",
    });
    let tensors = [
        ("metadata", "BOOL", vec![3], vec![0; 3]),
        ("q", "I8", vec![3, 1, 128], vec![8; 3 * 128]),
        ("k", "I8", vec![2, 16, 1, 128], keys),
        ("w", "F16", vec![3, 1], one.repeat(3)),
        ("q_descale", "F16", vec![3, 1], one.repeat(3)),
        ("k_descale", "F16", vec![2, 16, 1], one.repeat(32)),
        integers("cu_seqlens_q", &[2], &[0, 3]),
        integers("seqused_k", &[1], &[3]),
        integers("cmp_residual_k", &[1], &[1]),
        integers("block_table", &[1, 2], &[1, 99]),
        integers("output_idx_offset", &[3, 1], &[0, 10, 20]),
    ];
    // The keys in page 1 score 16, 17 and 18.
    let indices = [1, 0, -1, -1, 12, 11, 10, -1, 22, 21, 20, -1];
    let bits = |index: i32| if index < 0 { 0xFF80u16 } else { 0x4180 + 8 * (index % 10) as u16 };
    let values = indices.into_iter().flat_map(|index| bits(index).to_le_bytes()).collect();
    let expected = [
        integers("sparse_indices", &[3, 1, 4], &indices),
        ("sparse_values", "BF16", vec![3, 1, 4], values),
    ];
    assert_eq!(outputs(&safetensors(attributes, &tensors)), expected.map(owned));
}

fn longs(name: &'static str, shape: &[usize], values: &[i64]) -> Entry {
    (name, "I64", shape.into(), values.iter().flat_map(|value| value.to_le_bytes()).collect())
}

/// `tensors`, with `others` in place of those of the same name.
fn replaced(tensors: &[Entry], others: &[Entry]) -> Vec<Entry> {
    let kept = tensors.iter().filter(|entry| others.iter().all(|other| other.0 != entry.0));
    kept.chain(others).cloned().collect()
}

/// One query, whose even elements are 1. Those of key n are 1 too, with a scale of 2^n.
fn mxfp4_as_pytorch_saves_it() -> Vec<Entry> {
    vec![
        ("q", "F4", vec![1, 1, 1, 128], vec![0x02; 64]),
        ("k", "F4", vec![1, 16, 1, 128], vec![0x72; 16 * 64]),
        ("w", "F32", vec![1, 1, 1], 1f32.to_le_bytes().into()),
        ("q_descale", "F8_E8M0", vec![], vec![127]),
        ("k_descale", "F8_E8M0", vec![1, 16, 1, 2, 2], (127..143).flat_map(|n| [n; 4]).collect()),
        longs("seqused_k", &[], &[3]),
        longs("block_table", &[1, 2], &[0, i64::MAX]),
        longs("output_idx_offset", &[1, 1, 1], &[10]),
    ]
}

#[test]
fn pytorchs_types_give_the_result_of_the_operators_own() {
    let attributes =
        json!({"topk": "4", "quant_mode": "5", "layout_k": "PA_BBND", "return_value": "1"});
    let as_python_prints =
        json!({"topk": "4.0", "quant_mode": " 5\n", "layout_k": "pa_bbnd", "return_value": "True"});
    let saved = mxfp4_as_pytorch_saves_it();
    let plain = [
        ("q", "U8", vec![1, 1, 1, 64], saved[0].3.clone()),
        ("k", "U8", vec![1, 16, 1, 64], saved[1].3.clone()),
        ("q_descale", "U8", vec![1, 1, 1, 2, 2], vec![127; 4]),
        ("k_descale", "U8", saved[4].2.clone(), saved[4].3.clone()),
        integers("seqused_k", &[1], &[3]),
        integers("block_table", &[1, 2], &[0, 0]),
        integers("output_idx_offset", &[1, 1, 1], &[10]),
    ];
    // 256, 128, 64 and minus infinity.
    let values = [0x4380_u16, 0x4300, 0x4280, 0xFF80].map(u16::to_le_bytes).concat();
    let expected = [
        integers("sparse_indices", &[1, 1, 1, 4], &[12, 11, 10, -1]),
        ("sparse_values", "BF16", vec![1, 1, 1, 4], values),
    ]
    .map(owned);
    assert_eq!(outputs(&safetensors(attributes, &replaced(&saved, &plain))), expected);
    assert_eq!(outputs(&safetensors(as_python_prints, &saved)), expected);
}

#[test]
fn a_scale_with_no_axes_serves_its_whole_tensor() {
    let scale = |name, value: f32| (name, "F32", vec![], value.to_le_bytes().into());
    // Both bytes stand for 1.
    for (mode, dtype, one) in [("1", "F8_E4M3", 0x38), ("4", "U8", 0x08)] {
        let tensors = [
            ("q", dtype, vec![1, 1, 2, 128], vec![one; 256]),
            ("k", dtype, vec![1, 2, 1, 128], vec![one; 256]),
            ("w", "F32", vec![1, 1, 2], 1f32.to_le_bytes().repeat(2)),
            scale("q_descale", 0.5),
            scale("k_descale", 4.0),
        ];
        let attributes = json!({"topk": "2", "quant_mode": mode, "return_value": "1"});
        let five_hundred_and_twelve = 0x4400_u16.to_le_bytes();
        assert_eq!(
            outputs(&safetensors(attributes, &tensors))[1].3,
            five_hundred_and_twelve.repeat(2)
        );
    }
}

#[test]
fn pytorchs_types_are_refused_where_they_would_be_misread() {
    let saved = mxfp4_as_pytorch_saves_it();
    for (mode, other, cause) in [
        (
            "4",
            ("q", "F4", vec![1, 1, 1, 256], vec![0; 128]),
            "only for q and k when quant_mode is 5",
        ),
        ("5", ("k_descale", "F4", vec![1, 16, 1, 2, 4], vec![0; 64]), "k_descale has dtype F4"),
        ("5", ("q", "F8_E8M0", vec![1, 1, 1, 64], vec![0; 64]), "q has dtype F8_E8M0"),
        ("5", ("q", "F4", vec![1, 1, 2, 64], vec![0; 64]), "expected a last axis of 128"),
        ("5", ("w", "BF16", vec![1, 1, 1], vec![0; 2]), "w has dtype BF16, expected F32"),
        ("5", longs("w", &[1, 1, 1], &[1]), "w has dtype I64, expected F32"),
        ("5", longs("seqused_k", &[1], &[(1 << 32) + 3]), "seqused_k holds 4294967299"),
        ("5", longs("block_table", &[1, 1], &[1 << 32]), "block_table holds 4294967296"),
        ("5", longs("output_idx_offset", &[1, 1, 1], &[1 << 31]), "holds 2147483648"),
        ("5", ("q", "U8", vec![1 << 40, 1, 1, 0], vec![]), "with no axis of size 0"),
    ] {
        let attributes = json!({"quant_mode": mode, "layout_k": "PA_BBND"});
        let (outcome, output) = select(&safetensors(attributes, &replaced(&saved, &[other])));
        outcome.assert_fails(1, cause);
        assert_eq!(output, None);
    }
}

#[test]
fn a_fault_is_named_and_leaves_no_output() {
    let example = vendors_example();
    let whole = safetensors(Value::Null, &example);
    let with = |entry| safetensors(Value::Null, &[&example[..], &[entry]].concat());
    for (input, cause) in [
        (Vec::new(), "not a safetensors file"),
        (vec![0xFF; 64], "not a safetensors file"),
        (whole[..whole.len() - 1].into(), "not a safetensors file"),
        (safetensors(json!({"topk": "many"}), &example), "topk is \"many\""),
        (safetensors(json!({"quant_mode": "2"}), &example), "q has dtype F8_E4M3, expected I8"),
        (safetensors(Value::Null, &example[..4]), "k_descale is missing"),
        (with(integers("weights", &[1], &[0])), "weights is not an input; rename it to w"),
        (with(integers("seq_used_K", &[1], &[0])), "rename it to seqused_k"),
        (with(integers("block_tabel", &[1], &[0])), "rename it to block_table"),
        (with(integers("v", &[1], &[0])), "v is not an input; those are q, k, w"),
        (with(("seqused_k", "F64", vec![2], vec![0; 16])), "seqused_k has dtype F64"),
        (b"PK\x03\x04 and a pickle".into(), "as `torch.save` writes"),
        (with(integers("seqused_k", &[2], &[8, 9])), "seqused_k is 9"),
    ] {
        let (outcome, output) = select(&input);
        outcome.assert_fails(1, cause);
        assert_eq!((outcome.stderr.lines().count(), output), (1, None));
    }
    Outcome::of(&mut rucx("indexer --input absent --output out")).assert_fails(1, "read absent");
    Outcome::of(&mut rucx("indexer --input in")).assert_fails(2, "--output");
}

#[test]
fn a_near_miss_of_an_attribute_is_refused_by_name() {
    for (name, value, meant) in [
        ("top_k", "4", "topk"),
        ("TopK ", "4", "topk"),
        ("tpok", "4", "topk"),
        ("sparse_count", "4", "topk"),
        ("index_topk", "4", "topk"),
        ("sparse_mode", "3", "mask_mode"),
        ("maskmode", "3", "mask_mode"),
        ("mask_mdoe", "causal", "mask_mode"),
        ("is_causal", "True", "mask_mode"),
        ("quant-mode", "2", "quant_mode"),
        ("compress_ratio", "4", "cmp_ratio"),
        ("layout", "TND", "layout_q"),
        ("layout_key", "PA_BSND", "layout_k"),
        ("return_values", "1", "return_value"),
    ] {
        let (outcome, output) = select(&safetensors(json!({name: value}), &vendors_example()));
        outcome.assert_fails(1, &format!("{name} is not an attribute; rename it to {meant},"));
        assert_eq!(output, None);
    }
}

#[test]
fn other_metadata_and_near_misses_that_change_nothing_are_harmless() {
    let with_others = json!({
        "topk": "4", "top_k": "4", "sparse_mode": "0", "format": "pt", "top_p": "1", "top5": "93",
        "layout": "row_major", "quant_method": "fp8", "quant_model": "v3.2", "max_seqlen_q": "4",
        "topic": "7", "mode": "2", "seed": "3", "causal": "false", "": "",
    });
    let [plain, with_others] = [json!({"topk": "4"}), with_others]
        .map(|metadata| outputs(&safetensors(metadata, &vendors_example())));
    assert_eq!(plain, with_others);
}

#[test]
fn the_input_is_never_the_output() {
    let (folder, input) = (scratch_folder(), safetensors(Value::Null, &vendors_example()));
    fs::write(folder.join("in"), &input).unwrap();
    fs::hard_link(folder.join("in"), folder.join("hard")).unwrap();
    symlink("in", folder.join("soft")).unwrap();
    symlink(".", folder.join("here")).unwrap();
    for output in ["in", "./in", "hard", "soft", "here/in"] {
        Outcome::of(rucx(&format!("indexer -i in -o {output}")).current_dir(&folder))
            .assert_fails(1, "is the same file as the input");
        assert!(fs::read(folder.join("in")).unwrap() == input);
    }
    fs::remove_dir_all(folder).unwrap();
}

#[test]
fn an_earlier_output_is_replaced_whole_or_not_at_all() {
    let (folder, input) = (scratch_folder(), safetensors(Value::Null, &vendors_example()));
    let out = folder.join("out");
    fs::write(folder.join("in"), &input).unwrap();
    fs::write(folder.join("bad"), "no tensors").unwrap();
    fs::write(&out, "earlier").unwrap();
    fs::set_permissions(&out, fs::Permissions::from_mode(0o640)).unwrap();
    symlink("out", folder.join("link")).unwrap();
    let run = |script: &str| {
        Outcome::of(Command::new("sh").args(["-c", script, RUCX]).current_dir(&folder))
    };
    run(r#""$0" indexer -i bad -o link"#).assert_fails(1, "not a safetensors file");
    // The limit stands in for a disk that fills up during the write.
    run(r#"trap '' XFSZ; ulimit -f 8; "$0" indexer -i in -o link"#).assert_fails(1, "cannot write");
    assert_eq!(fs::read(&out).unwrap(), b"earlier");

    run(r#""$0" indexer -i in -o link"#).success();
    let written = fs::read(&out).unwrap();
    assert_eq!(fs::metadata(&out).unwrap().permissions().mode() & 0o777, 0o640);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 4);
    for script in ["-o /dev/stdout >out", "-o /dev/stdout | cat >out"] {
        run(&format!(r#""$0" indexer -i in {script}"#)).success();
        assert!(fs::read(&out).unwrap() == written, "{script}");
    }
    fs::remove_dir_all(folder).unwrap();
    assert!(select(&input).1 == Some(written));
}

#[test]
fn the_benchmarks_run_in_every_mode() {
    let prefill = (1..=5).map(|mode| (format!("prefill --queries 9 --quant-mode {mode}"), 9));
    for (test, queries) in prefill.chain([("decode --kernel portable".into(), 1)]) {
        let arguments = format!("perftest -t indexer_{test} --keys 2500 -T 2 -n 2 --json");
        let line: Value =
            serde_json::from_str(&Outcome::of(&mut rucx(&arguments)).success()).unwrap();
        for (field, value) in
            [("queries", queries), ("keys", 2500), ("threads", 2), ("iterations", 2)]
        {
            assert_eq!(line[field], value, "{line}");
        }
        assert!(line["median_us"].as_f64() > Some(0.0), "{line}");
    }
}
