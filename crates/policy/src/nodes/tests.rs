//! Checks the indexes and the search for gangs against brute force, on seeded random pools.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use allot_model::{Filter, NodeId, NodeTemplate, Packing, Requirement, Resource, Resources, Selector, Taint};
use allot_state::{Device, NodeSpec, device_count};

use super::picker::{Fit, ReservedNodes};
use super::{GpuWorkload, NodeInfo, PoolNodes, Unfit, fit_on, fit_projected};
use crate::need::{Need, Part, TaskSize};

struct Random(u64);

impl Random {
    fn below(&mut self, end: u64) -> u64 {
        self.0 = BuildHasherDefault::<DefaultHasher>::default().hash_one(self.0);
        self.0 % end
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len() as u64) as usize]
    }

    fn node(&mut self, id: u64) -> NodeInfo {
        let mut labels = vec![("host", id), ("zone", id % 2)];
        labels.extend((self.below(8) > 0).then_some(("rack", id % 3)));
        let size = self.pick(&["cpu=4,memory=8", "cpu=7,memory=6,gpu=1", "cpu=6,memory=9,gpu=2,fpga=1"]);
        let mut spec = spec(id, size.parse().unwrap(), &labels);
        spec.max_tasks = self.pick(&[2, 3, 99]);
        spec.taints = Taint::parse_all((self.below(8) == 0).then_some("spot")).unwrap();
        spec.gpu_faults.extend((self.below(8) == 0).then(|| (0, "lost".into())));
        NodeInfo::empty(spec.into())
    }

    fn request(&mut self) -> Resources {
        let other = self.pick(&["", "", "", "gpu=0.3", "gpu=0.4", "gpu=0.7", "gpu=1", "gpu=2", "fpga=1"]);
        format!("cpu={},memory={},{other}", self.below(4), self.below(4)).parse().unwrap()
    }

    /// Gives some of the need's parts a node of their own, or one task on each node.
    fn add_rules(&mut self, need: &mut Need) {
        for part in &mut need.parts {
            (part.is_exclusive, part.one_per_node) = (self.below(5) == 0, self.below(3) == 0);
        }
    }

    fn filter(&mut self, hosts: u64) -> Filter {
        let mut tests = Vec::new();
        for _ in 0..self.below(3) {
            let (host, other) = (self.below(hosts), self.below(hosts));
            tests.push(match self.below(8) {
                0 => format!("host={host}"),
                1 => format!("host in ({host},{other})"),
                2 => format!("zone={}", host % 2),
                3 => format!("zone!={}", host % 2),
                4 => format!("rack notin ({},9)", host % 3),
                5 => self.pick(&["rack", "!rack", "!other"]).into(),
                _ => format!("host!={host}"),
            });
        }
        let mut selector: Selector = tests.join(",").parse().unwrap();
        let [only, never] = [(); 2].map(|()| {
            BTreeSet::from_iter((0..self.pick(&[0, 0, 0, 0, 3])).map(|_| format!("n{}", self.below(hosts))))
        });
        selector.0.extend(Requirement::of_names(&only, &never));
        Filter {
            selector,
            tolerations: Taint::parse_all((self.below(2) == 0).then_some("spot")).unwrap(),
            avoided: (0..self.pick(&[0, 0, 2])).map(|_| format!("n{}", self.below(hosts)).into()).collect(),
            ..Filter::default()
        }
    }

    /// Starts a task on a node, empties it, replaces it or removes it.
    fn disturb(&mut self, pool: &mut PoolNodes, hosts: u64) {
        let id = NodeId(self.below(hosts) as u32);
        match (self.below(8), pool.info(id)) {
            (0, _) => _ = pool.set_info(id, None),
            (1, _) | (_, None) => _ = pool.set_info(id, Some(self.node(id.0.into()))),
            (2, Some(info)) => _ = pool.set_info(id, Some(NodeInfo::empty(info.spec.clone()))),
            (_, Some(info)) => {
                let request = self.request();
                let size = TaskSize { request: &request, is_exclusive: self.below(8) == 0 };
                if let Some(devices) = info.fit(size) {
                    pool.update(id, |info| info.take(size, devices));
                }
            }
        }
    }
}

fn spec(id: u64, resources: Resources, labels: &[(&str, u64)]) -> NodeSpec {
    let labels = labels.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect();
    let template = NodeTemplate { resources, labels, ..NodeTemplate::default() };
    NodeSpec::from_template(&template, format!("n{id}").into(), "default".into())
}

fn gang(parts: impl IntoIterator<Item = (u64, Resources, Filter)>, within: Option<&str>) -> Need {
    let within = within.map(Into::into);
    let mut need =
        Need { total: Resources::ZERO, parts: Vec::new(), time_limit: None, longest_run: None, within };
    for ((count, request, mut filter), offset) in parts.into_iter().zip(0..) {
        filter.selector.add(&need.within.as_deref().unwrap_or_default().parse().unwrap());
        need.total.add_times(&request, count);
        need.parts.push(Part { offset, count: count as u32, request, filter, ..task("") });
    }
    need
}

fn task(selector: &str) -> Part {
    let filter = Filter { selector: selector.parse().unwrap(), ..Filter::default() };
    Part {
        offset: 0,
        count: 1,
        request: "cpu=1".parse().unwrap(),
        filter,
        is_exclusive: false,
        one_per_node: false,
    }
}

fn infos(pool: &PoolNodes) -> BTreeMap<NodeId, NodeInfo> {
    pool.all().map(|(id, info)| (id, info.clone())).collect()
}

#[test]
fn every_search_for_a_node_agrees_with_a_scan_and_with_new_indexes() {
    for (seed, hosts) in [(1, 4), (2, 30), (3, 200)] {
        let random = &mut Random(seed);
        let mut pool = PoolNodes::default();
        (0..3 * hosts).for_each(|_| random.disturb(&mut pool, hosts));
        // These come again and again, and so get indexes of their own.
        let common = Vec::from_iter((0..6).map(|_| random.filter(hosts)));
        for step in 0..400 {
            // A long run of changes passes the end of the log.
            let changes = if step % 200 == 199 { 5000 } else { random.pick(&[0, 1, 3, 40]) };
            (0..changes).for_each(|_| random.disturb(&mut pool, hosts));
            let filter =
                common.get(random.below(9) as usize).cloned().unwrap_or_else(|| random.filter(hosts));
            let part =
                &Part { request: random.request(), filter, is_exclusive: random.below(8) == 0, ..task("") };
            let passing = || pool.all().filter(|(_, info)| info.spec.passes(&part.filter));
            let fitting = || passing().filter(|(_, info)| info.fit(part.size()).is_some());
            let fullest = fitting().min_by_key(|(id, info)| {
                let grant =
                    info.gpu_grants().filter(|grant| *grant >= part.request.get(&Resource::Gpu)).min();
                (grant, info.free.get(&Resource::Cpu), info.free.get(&Resource::Memory), *id)
            });
            let node = |fit: Option<Fit>| fit.map(|fit| fit.node);
            assert_eq!(node(pool.picker().best_fit(part)), fullest.map(|(id, _)| id), "{seed} {step}");
            let chosen = |pool: &PoolNodes| {
                [pool.picker().worst_fit(part), pool.picker().choose(part, &GpuWorkload::default())].map(node)
            };
            for chosen in chosen(&pool) {
                assert!(chosen.map_or(fullest.is_none(), |chosen| fitting().any(|(id, _)| id == chosen)));
            }
            let hosts =
                passing().filter(|(_, info)| NodeInfo::empty(info.spec.clone()).fit(part.size()).is_some());
            let hosts = Vec::from_iter(BTreeSet::from_iter(hosts.map(|(id, _)| id)));
            let need = gang([(1, part.request.clone(), part.filter.clone())], None);
            assert_eq!((pool.could_fit(&need), pool.candidates(&need)), (!hosts.is_empty(), hosts));
            if step % 16 == 0 {
                let mut rebuilt = PoolNodes::default();
                infos(&pool).into_iter().for_each(|(id, info)| _ = rebuilt.set_info(id, Some(info)));
                assert_eq!(chosen(&pool), chosen(&rebuilt), "{seed} {step}");
            }
        }
    }
}

#[test]
fn distinct_selectors_share_indexes_and_a_selective_one_gets_its_own() {
    let specs = (0..1000).map(|id| {
        let labels = [("host", id), ("rack", id / 50), ("half", id / 500)];
        Arc::new(spec(id, "cpu=4".parse().unwrap(), &labels))
    });
    let pool = PoolNodes::of_empty(specs, Packing::Pack);
    let indexed = || pool.indexes.borrow().nodes_indexed();
    let skipped_by = |selector: &str| {
        let part = task(selector);
        pool.select(&part.filter, |nodes| nodes.fullest(&part.request).next().map(|_| nodes.skipped.get()))
            .unwrap()
    };
    assert_eq!((0..1000).map(|host| skipped_by(&format!("host!={host}"))).sum::<usize>(), 1);
    assert_eq!(indexed(), 1000);
    assert_eq!([skipped_by("host=999"), skipped_by("rack=19,host!=7")], [0, 0]);
    assert_eq!(indexed(), 1051);
    let skipped: usize = (0..1000).map(|host| skipped_by(&format!("half!=0,host!={host}"))).sum();
    assert!(skipped < 5000, "{skipped}");
    assert_eq!(indexed(), 1551);
}

/// Tries every node and every set of GPUs for each member in turn. `closed` is a mask of the nodes that have a member
/// with `one_per_node`.
fn fits_by_brute_force(members: &[&Part], nodes: &mut [NodeInfo], first: usize, closed: u64) -> bool {
    let Some((part, rest)) = members.split_first() else { return true };
    (first..nodes.len()).filter(|at| !part.one_per_node || closed & 1 << at == 0).any(|at| {
        let before = nodes[at].clone();
        (0..1 << device_count(before.size())).filter(|devices| can_take(&before, part, *devices)).any(
            |devices| {
                nodes[at].take(part.size(), devices);
                let fits = fits_by_brute_force(
                    rest,
                    nodes,
                    if rest.first() == Some(part) { at } else { 0 },
                    closed | u64::from(part.one_per_node) << at,
                );
                nodes[at] = before.clone();
                fits
            },
        )
    })
}

fn can_take(info: &NodeInfo, part: &Part, devices: u64) -> bool {
    info.slots > 0
        && (!part.is_exclusive || info.slots == info.spec.max_tasks as usize)
        && part.request.fits_in(&info.free)
        && info.gpus.can_give(devices, &part.request, info.size(), Device::free)
        && info.spec.passes(&part.filter)
}

fn domain(need: &Need, info: &NodeInfo) -> Option<String> {
    info.spec.labels.get(need.within.as_deref()?).cloned()
}

/// Checks that `fits` is a valid arrangement, and that there is one whenever brute force finds one.
fn check(need: &Need, nodes: &BTreeMap<NodeId, NodeInfo>, fits: Option<Vec<Fit>>) -> bool {
    let Some(fits) = fits else {
        let members = need.parts.iter().flat_map(|part| std::iter::repeat_n(part, part.count as usize));
        let members = Vec::from_iter(members);
        for value in BTreeSet::from_iter(nodes.values().map(|info| domain(need, info))) {
            let mut inside =
                Vec::from_iter(nodes.values().filter(|info| domain(need, info) == value).cloned());
            assert!(!fits_by_brute_force(&members, &mut inside, 0, 0), "{need:?}");
        }
        return false;
    };
    let mut nodes = nodes.clone();
    let mut closed = BTreeSet::new();
    for fit in &fits {
        let (info, part) = (nodes.get_mut(&fit.node).unwrap(), &need.parts[fit.offset as usize]);
        assert!(
            can_take(info, part, fit.devices) && (!part.one_per_node || closed.insert(fit.node)),
            "{need:?}"
        );
        info.take(part.size(), fit.devices);
    }
    for part in &need.parts {
        assert_eq!(fits.iter().filter(|fit| fit.offset == part.offset).count(), part.count as usize);
    }
    assert_eq!(BTreeSet::from_iter(fits.iter().map(|fit| domain(need, &nodes[&fit.node]))).len(), 1);
    true
}

fn compare_gangs_with_brute_force(seeds: std::ops::Range<u64>) {
    let mut fitted = [0; 2];
    for seed in seeds {
        let random = &mut Random(seed);
        let mut pool = PoolNodes::new(random.pick(&[Packing::Pack, Packing::Spread]));
        let within = random.pick(&[None, None, Some("zone")]);
        let hosts = if within.is_some() { 6 } else { 4 };
        (0..hosts).for_each(|id| _ = pool.set_info(NodeId(id as u32), Some(random.node(id))));
        let kinds = 2 + random.below(4);
        let part = |_| {
            let filter = if random.below(4) == 0 { random.filter(hosts) } else { Filter::default() };
            (1 + random.below(7 / kinds), random.request(), filter)
        };
        let mut need = gang(Vec::from_iter((0..kinds).map(part)), within);
        if seed % 3 == 2 {
            random.add_rules(&mut need);
        }
        let need = &need;
        // The same gang is tried after each change, which tests what is remembered.
        for _ in 0..4 {
            let nodes = infos(&pool);
            let mut reserved = ReservedNodes::from_iter(nodes.clone().pop_first());
            reserved.values_mut().for_each(|later| {
                later.add_projected(TaskSize { request: &"cpu=3".parse().unwrap(), is_exclusive: false }, 0)
            });
            let mut spare = nodes.clone();
            reserved.iter().for_each(|(id, later)| _ = spare.insert(*id, nodes[id].excluding(later)));
            check(need, &spare, pool.picker_excluding([Some(&reserved), None]).gang(need));
            let fits = check(need, &nodes, pool.picker().gang(need));
            fitted[usize::from(fits)] += 1;
            assert_eq!(fit_projected(need, pool.all()).is_some(), fits, "{seed}");
            let empty =
                Vec::from_iter(nodes.iter().map(|(id, info)| (*id, NodeInfo::empty(info.spec.clone()))));
            let could_fit = check(need, &empty.iter().cloned().collect(), fit_on(need, &empty).ok());
            assert_eq!(pool.could_fit(need), could_fit, "{seed}");
            random.disturb(&mut pool, hosts);
        }
    }
    assert!(fitted[0] < 4 * fitted[1] && fitted[1] < 4 * fitted[0], "{fitted:?}");
}

#[test]
fn a_gang_of_up_to_five_kinds_fits_exactly_when_brute_force_says_so() {
    compare_gangs_with_brute_force(0..150);
}

#[test]
#[ignore = "takes a minute unless optimised"]
fn twenty_thousand_gangs_fit_exactly_when_brute_force_says_so() {
    compare_gangs_with_brute_force(0..20_000);
}

/// Nodes that are each exactly as large as some members of three kinds, and the gang of all those members.
fn exact_split(random: &mut Random, members: u64) -> (Need, Vec<(NodeId, NodeInfo)>) {
    let requests: [Resources; 3] = [(); 3]
        .map(|()| format!("cpu={},memory={}", 1 + random.below(12), 1 + random.below(12)).parse().unwrap());
    let most = random.pick(&[2, 3, 5, 9, 17, 33]);
    let mut counts = [0; 3];
    let mut nodes = Vec::new();
    while counts.iter().sum::<u64>() + 3 * most <= members {
        let mut size = Resources::ZERO;
        for (request, count) in requests.iter().zip(&mut counts) {
            let here = random.below(most);
            size.add_times(request, here);
            *count += here;
        }
        nodes.push((NodeId(nodes.len() as u32), NodeInfo::empty(spec(0, size, &[]).into())));
    }
    let parts = counts.into_iter().zip(requests).map(|(count, request)| (count, request, Filter::default()));
    (gang(parts.filter(|(count, ..)| *count > 0), None), nodes)
}

fn failures_of_exact_splits(seeds: std::ops::Range<u64>, members: u64) -> Vec<(u64, Unfit)> {
    let mut failures = Vec::new();
    for seed in seeds {
        let (need, nodes) = exact_split(&mut Random(seed), members);
        match fit_on(&need, &nodes) {
            Ok(fits) => _ = check(&need, &nodes.into_iter().collect(), Some(fits)),
            Err(unfit) => failures.push((seed, unfit)),
        }
    }
    failures
}

#[test]
fn a_gang_that_needs_every_last_resource_is_arranged() {
    assert_eq!(failures_of_exact_splits(0..10, 200), []);
}

#[test]
#[ignore = "takes minutes unless optimised"]
fn the_largest_gangs_that_need_every_last_resource_are_arranged() {
    let sizes = [120, 500, allot_model::limits::GANG];
    assert_eq!(sizes.map(|members| failures_of_exact_splits(0..1000, members)), [[], [], []]);
}

#[test]
fn a_large_gang_that_just_fails_to_fit_is_proven_not_to() {
    // Each node holds two of the first kind, one of it and two of the second, or three of the second.
    let nodes =
        (0..500).map(|id| (NodeId(id), NodeInfo::empty(spec(0, "cpu=11".parse().unwrap(), &[]).into())));
    let parts = [(401, "cpu=5"), (1100, "cpu=3"), (9, "cpu=1")];
    let need = gang(parts.map(|(count, request)| (count, request.parse().unwrap(), Filter::default())), None);
    assert_eq!(fit_on(&need, &Vec::from_iter(nodes)).err(), Some(Unfit::Proven));
}
