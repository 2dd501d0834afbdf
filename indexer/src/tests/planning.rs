//! Plans and workspaces: balance, reuse, and memory.

use rucx_testkit::{allocations, heap_bytes, rng, spawn};

use super::case::{Case, LAYOUTS};
use crate::{ErrorKind, Indexer, Inputs, Mask, Plan, QuantMode, Sizes, Workspace};

fn plan_for(indexer: Indexer, queries: usize, keys: usize) -> Plan {
    let sizes = Sizes::new(1, 64).max_seqlen_q(queries).max_seqlen_k(keys);
    indexer.plan_from_sizes(sizes, &Inputs::new()).unwrap()
}

#[test]
fn threads_of_equal_speed_finish_together() {
    for (queries, keys) in [(1, 131_072), (256, 8192), (3, 50_000), (4096, 4096)] {
        for threads in [2, 3, 8] {
            let plan = plan_for(Indexer::new().mask(Mask::Causal).threads(threads), queries, keys);
            let mut loads = vec![0; threads];
            for task in &plan.tasks {
                *loads.iter_mut().min().unwrap() += task.block.queries.len() * task.keys.len();
            }
            let (least, most) = (loads.iter().min().unwrap(), loads.iter().max().unwrap());
            assert!(most - least <= most / 20, "{queries} x {keys}: {loads:?}");
        }
    }
}

#[test]
fn the_workspace_is_as_stated_and_does_not_grow_with_the_keys() {
    spawn((), |_, ()| {
        for (threads, queries) in [(1, 1), (3, 256)] {
            let indexer = Indexer::new().threads(threads);
            let plan = plan_for(indexer, queries, 1_310_720);
            assert_eq!(plan.workspace_bytes(), plan_for(indexer, queries, 1).workspace_bytes());
            let before = heap_bytes();
            let _workspace = Workspace::new(&plan).unwrap();
            let taken = heap_bytes() - before;
            // Starting a thread takes a few bytes more.
            assert!((0..1024 * threads).contains(&(taken - plan.workspace_bytes())), "{taken}");
        }
    })
    .join();
}

#[test]
fn runs_allocate_nothing_and_leave_nothing_behind() {
    let rng = &mut rng();
    for (mode, threads) in QuantMode::ALL.iter().copied().zip([1, 2, 3, 1, 2]) {
        let case = Case::random(mode, 64, &[(9, 400), (1, 2000)], rng).causal(2, rng);
        let (layout_q, layout_k) = LAYOUTS[threads];
        let call = case.lay_out(layout_q, layout_k, rng);
        let (indexer, inputs) = (call.indexer.topk(40).return_value(false), call.inputs());
        let expected = indexer.select(&inputs).unwrap().indices;
        let plan = indexer.threads(threads).plan(&inputs).unwrap();
        let mut workspace = Workspace::new(&plan).unwrap();
        for _ in 0..10 {
            let mut indices = vec![-2; expected.len()];
            let run = || plan.run(&inputs, &mut workspace, &mut indices, None).unwrap();
            assert_eq!(allocations(run), 0);
            assert_eq!(indices, expected);
        }
    }
}

#[test]
fn plans_from_lengths_alone_share_one_workspace() {
    let rng = &mut rng();
    let mut workspace = Workspace::new(&plan_for(Indexer::new().topk(1), 1, 1)).unwrap();
    for ((layout_q, layout_k), (mode, heads, topk, threads)) in LAYOUTS.into_iter().zip([
        (QuantMode::Int8, 64, 300, 2),
        (QuantMode::Fp8, 7, 5, 3),
        (QuantMode::MxFp4, 64, 100, 1),
        (QuantMode::MxFp8, 33, 17, 2),
    ]) {
        let case = Case::random(mode, heads, &[(threads * 3, 900), (1, 40)], rng).causal(3, rng);
        let mut call = case.lay_out(layout_q, layout_k, rng);
        let indexer = call.indexer.topk(topk).threads(threads).return_value(false);
        let complete = call.clone();
        call.tensors.retain(|name, _| name.contains("seq") || name.contains("residual"));
        let plan = indexer.plan_from_sizes(Sizes::new(2, heads), &call.inputs()).unwrap();
        workspace.reserve(&plan).unwrap();
        let expected = indexer.select(&complete.inputs()).unwrap().indices;
        let mut indices = vec![-2; expected.len()];
        plan.run(&complete.inputs(), &mut workspace, &mut indices, None).unwrap();
        assert_eq!(indices, expected);
    }
}

#[test]
fn a_run_refuses_what_it_was_not_made_for_and_writes_nothing() {
    let rng = &mut rng();
    let mut call = |heads, lengths| Case::random(QuantMode::Fp8, heads, lengths, rng).padded();
    let planned = call(2, &[(2, 20)]);
    let indexer = planned.indexer.topk(4).return_value(false);
    let plan = indexer.plan(&planned.inputs()).unwrap();
    let len = indexer.select(&planned.inputs()).unwrap().indices.len();
    let refusal = |plan: &Plan, inputs, workspace_of: &Plan, len, values: Option<usize>| {
        let (mut indices, mut values) =
            (vec![7; len], values.map(|len| vec![Default::default(); len]));
        let workspace = &mut Workspace::new(workspace_of).unwrap();
        let error = plan.run(&inputs, workspace, &mut indices, values.as_deref_mut()).unwrap_err();
        assert_eq!(indices, vec![7; len]);
        (error.kind(), error.name().to_owned())
    };
    let others = [call(3, &[(2, 20)]), call(2, &[(2, 21)]), call(2, &[(2, 20), (0, 0)])];
    for other in &others {
        assert_eq!(
            refusal(&plan, other.inputs(), &plan, len, None),
            (ErrorKind::Plan, "plan".into())
        );
    }
    let inputs = planned.inputs();
    let [threaded, valued] =
        [indexer.threads(2), indexer.return_value(true)].map(|other| other.plan(&inputs).unwrap());
    for (found, kind, name) in [
        (refusal(&threaded, inputs, &plan, len, None), ErrorKind::Plan, "workspace"),
        (refusal(&plan, inputs, &plan, len - 1, None), ErrorKind::Shape, "sparse_indices"),
        (refusal(&plan, inputs, &plan, len, Some(len)), ErrorKind::Unexpected, "sparse_values"),
        (refusal(&valued, inputs, &plan, len, None), ErrorKind::Missing, "sparse_values"),
        (refusal(&valued, inputs, &plan, len, Some(1)), ErrorKind::Shape, "sparse_values"),
    ] {
        assert_eq!(found, (kind, name.into()));
    }
}
