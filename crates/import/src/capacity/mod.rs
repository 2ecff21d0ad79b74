//! Reads `capacity-scheduler.xml`.

mod mappings;
mod properties;
mod shares;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use allot_model::file::ParseError;
use allot_model::{
    Bound, Bounds, DEFAULT_POOL, Name, Order, PoolBounds, QueuePath, Resource, check_identifier, limits,
};

use crate::access::Acl;
use crate::plan::{Plan, Queue, Settings};
use crate::resources::{CPU_AND_MEMORY, binding, exceeds, is_zero, part, scaled};
use crate::tree::Node;
use properties::{Properties, items};
use shares::{Capacity, divide, weights};

const LABELS: &str = "accessible-node-labels";
const MONITOR: &str = "yarn.resourcemanager.monitor.capacity.preemption";

/// A queue's effective settings, from which those of its children are derived.
#[derive(Clone, Default)]
struct Standing {
    weight: Option<f64>,
    /// For each partition that the queue may use, its guarantee, and its maximum combined with its
    /// ancestors'.
    partitions: BTreeMap<Name, PoolBounds>,
    default_label: Option<Name>,
    protected: bool,
    stopped: bool,
}

struct Reader<'a> {
    properties: &'a Properties,
    plan: &'a mut Plan,
    /// The queues under which YARN creates queues automatically.
    nurseries: BTreeSet<QueuePath>,
}

pub fn read(top: &Node, plan: &mut Plan) -> Result<(), ParseError> {
    let properties = &Properties::read(top, plan)?;
    if properties.global("root.queues").is_none() {
        return Err(top.error(
            "there is no `yarn.scheduler.capacity.root.queues`, so this is not a capacity-scheduler.xml",
        ));
    }
    for (_, node) in properties.like("", LABELS).chain(properties.like("", "default-node-label-expression")) {
        items(node).filter(|label| *label != "*").try_for_each(|label| add_pool(plan, label, node))?;
    }
    for (name, node) in properties.like("root.", ".capacity") {
        name.split_once(&format!("{LABELS}.")).map_or(Ok(()), |(_, label)| add_pool(plan, label, node))?;
    }
    let whole = Bounds::from([Resource::Cpu, Resource::Memory].map(|resource| (resource, part(1.0))));
    let partitions = plan.pools.iter().cloned().chain([DEFAULT_POOL.into()]);
    let partitions =
        partitions.map(|pool| (pool, PoolBounds { guaranteed: whole.clone(), max: whole.clone() })).collect();
    let mut reader = Reader { properties, plan, nurseries: BTreeSet::new() };
    reader.queue(QueuePath::root(), Standing { partitions, ..Standing::default() }, top)?;
    reader.cluster()?;
    mappings::read(properties, &reader.nurseries, reader.plan)?;

    for (_, node) in properties
        .like("root.", "capacity")
        .filter(|(name, _)| name.is_empty() || name.starts_with(LABELS) || *name == "maximum-")
    {
        node.mark();
    }
    for (node, _) in properties.list.unread().into_iter().filter(|(_, is_repeated)| !is_repeated) {
        let queue = node
            .name
            .strip_suffix(".capacity")
            .and_then(|path| path.parse().ok())
            .filter(|path| plan.is_parent(path).is_none());
        if let Some(queue) = queue.filter(|queue: &QueuePath| {
            !queue.as_str().contains(LABELS) && !queue.as_str().contains("template")
        }) {
            plan.leave_out(node, &format!("no `queues` list has {queue}"));
        }
    }
    plan.leave_out_unread(&properties.list);
    Ok(())
}

fn add_pool(plan: &mut Plan, label: &str, node: &Node) -> Result<(), ParseError> {
    node.blame(check_identifier("node label", label))?;
    if label == DEFAULT_POOL {
        return Err(node.error("the node label `default` has the name of the pool for nodes with no label"));
    }
    if plan.pools.insert(label.into()) {
        plan.remark(
            node,
            format!("the node label {label} becomes a pool: start its agents with `--pool {label}`"),
        );
    }
    if plan.pools.len() < limits::POOLS {
        Ok(())
    } else {
        Err(node.error(format!("more than {} node labels", limits::POOLS - 1)))
    }
}

fn in_partition(partition: &str, key: &str) -> String {
    if partition == DEFAULT_POOL { key.into() } else { format!("{LABELS}.{partition}.{key}") }
}

impl Reader<'_> {
    /// Reads a queue and its subtree. Returns whether the whole subtree is protected from preemption.
    fn queue(&mut self, path: QueuePath, mut own: Standing, declared: &Node) -> Result<bool, ParseError> {
        let properties = self.properties;
        let keys = [path.to_string()];
        let list = properties.get(&keys, "queues");
        let makes_queues = ["auto-create-child-queue.enabled", "auto-queue-creation-v2.enabled"]
            .map(|key| properties.get(&keys, key).is_some_and(|flag| flag.says("true")));
        let is_parent = list.is_some() || makes_queues.contains(&true);
        let line = properties.get(&keys, "capacity").unwrap_or(declared);
        let mut settings = self.settings(&keys, &mut own, is_parent, &path, line)?;

        let mut children = Vec::new();
        for (name, list) in list.into_iter().flat_map(|list| items(list).map(move |name| (name, list))) {
            children.push(self.plan.declare(&path, name, list)?);
        }
        let child_keys = Vec::from_iter(children.iter().map(|child| vec![child.to_string()]));
        let mut is_protected = own.protected || !children.is_empty();
        for (child, standing) in children.iter().zip(self.hand_down(&own, &child_keys, list)?) {
            is_protected &= self.queue(child.clone(), standing, list.unwrap_or(declared))?;
        }
        let mut template = is_parent.then(Settings::default);
        if makes_queues.contains(&true) {
            let keys = [
                "leaf-queue-template",
                "auto-queue-creation-v2.leaf-template",
                "auto-queue-creation-v2.template",
            ];
            let keys = keys.map(|key| format!("{path}.{key}")).to_vec();
            let mut made = self.hand_down(&own, std::slice::from_ref(&keys), None)?.remove(0);
            if makes_queues[1] {
                // The weight is relative to an unknown number of siblings, so it implies no guarantee.
                made.partitions.values_mut().for_each(|bounds| bounds.guaranteed.clear());
                made.weight = made.weight.filter(|weight| *weight > 0.0);
            }
            let mut settings = self.settings(&keys, &mut made, false, &path, line)?;
            settings.preemption.extend(made.protected.then(|| ("preemptable", false.into())));
            is_protected &= made.protected;
            template = Some(settings);
            self.nurseries.insert(path.clone());
        }
        // In Allot a child cannot undo protection, so it is set only if every queue below is protected.
        settings.preemption.extend(is_protected.then(|| ("preemptable", false.into())));
        self.plan.queues.insert(path, Queue { line: Some(line.line), settings, template });
        Ok(is_protected)
    }

    /// Derives the effective settings of each child. A child is given by the prefixes of its keys.
    fn hand_down(
        &mut self,
        parent: &Standing,
        children: &[Vec<String>],
        list: Option<&Node>,
    ) -> Result<Vec<Standing>, ParseError> {
        let inherited = Standing {
            weight: None,
            partitions: BTreeMap::new(),
            default_label: parent.default_label.clone(),
            ..*parent
        };
        let mut standings = vec![inherited; children.len()];
        for (partition, above) in &parent.partitions {
            let read = |keys: &Vec<String>, key| {
                self.properties.get(keys, &in_partition(partition, key)).map(Capacity::read).transpose()
            };
            let capacities: Vec<_> = children
                .iter()
                .map(|keys| Ok(read(keys, "capacity")?.unwrap_or_default()))
                .collect::<Result<_, ParseError>>()?;
            let (guarantees, is_exact) = divide(&above.guaranteed, &capacities);
            if let Some(list) = list.filter(|_| !is_exact) {
                self.plan.remark(list, "these queues mix amounts with percentages or weights, which are taken to be of the parent's whole");
            }
            if **partition == *DEFAULT_POOL {
                let sum = capacities.iter().map(Capacity::percent).sum::<Option<f64>>();
                if let Some((list, sum)) =
                    list.zip(sum).filter(|(_, sum)| (sum - 100.0).abs() > 0.1 && *sum > 0.0)
                {
                    self.plan.remark(
                        list,
                        format!("the capacities of these queues add up to {sum:.1}, not to 100"),
                    );
                }
                let weights = weights(&capacities, &guarantees).unwrap_or_default();
                standings
                    .iter_mut()
                    .zip(weights)
                    .for_each(|(standing, weight)| standing.weight = Some(weight));
            }
            for ((standing, keys), guaranteed) in standings.iter_mut().zip(children).zip(guarantees) {
                let own_max = read(keys, "maximum-capacity")?.map(|max| max.of(&above.max));
                let is_listed = self
                    .properties
                    .get(keys, LABELS)
                    .is_none_or(|list| items(list).any(|label| label == "*" || *label == **partition));
                // With neither a capacity nor a maximum there, YARN gives a queue next to nothing of a label.
                let has_part = guaranteed.values().any(|bound| !is_zero(*bound)) || own_max.is_some();
                if **partition == *DEFAULT_POOL || is_listed && has_part {
                    let max = above.max.clone().into_iter().chain(own_max.unwrap_or_default()).collect();
                    standing.partitions.insert(partition.clone(), PoolBounds { guaranteed, max });
                }
            }
        }
        Ok(standings)
    }

    fn settings(
        &mut self,
        keys: &[String],
        own: &mut Standing,
        is_parent: bool,
        path: &QueuePath,
        node: &Node,
    ) -> Result<Settings, ParseError> {
        let properties = self.properties;
        let get = |key| properties.get(keys, key);
        own.protected = get("disable_preemption").map_or(own.protected, |flag| flag.says("true"));
        own.stopped |= get("state").is_some_and(|state| state.says("stopped"));
        own.default_label = get("default-node-label-expression")
            .map(|label| label.value().into())
            .or(own.default_label.take());
        let is_root = path.depth() == 0 && is_parent;
        // This marks the key as read. It has had its effect in `derive_children`, or has none.
        get(LABELS);
        let mut settings = Settings {
            weight: own.weight,
            stopped: own.stopped,
            max_running_jobs: get("max-parallel-apps")
                .or_else(|| properties.global("max-parallel-apps"))
                .map(Node::number)
                .transpose()?,
            submit: get("acl_submit_applications").map(|acl| Acl::read(acl, self.plan)),
            admin: get("acl_administer_queue").map(|acl| Acl::read(acl, self.plan)),
            ..Settings::default()
        };
        if let Some(state) = get("state").filter(|state| state.says("stopped")) {
            self.plan.remark(
                state,
                format!(
                    "{path} is stopped, which becomes an empty `submit` list: its admins may still submit"
                ),
            );
        }
        if !is_root {
            self.bounds(&mut settings, own, is_parent, path, node);
        }
        if !is_parent {
            if get("ordering-policy").is_none_or(|policy| !policy.says("fair")) {
                settings.order = Order::Fifo;
                settings.priority_first = true;
            }
            if let Some(policy) =
                get("ordering-policy").filter(|policy| !policy.says("fair") && !policy.says("fifo"))
            {
                self.plan.leave_out(policy, "it is neither fifo nor fair");
            }
            settings.user_max = self.user_max(
                get("user-limit-factor").or_else(|| properties.global("user-limit-factor")),
                own,
                path,
                node,
            )?;
        }
        if get("intra-queue-preemption.disable_preemption").is_some_and(|flag| flag.says("true")) {
            settings.preemption.insert("within_queue", false.into());
        }
        Ok(settings)
    }

    fn bounds(
        &mut self,
        settings: &mut Settings,
        own: &Standing,
        is_parent: bool,
        path: &QueuePath,
        node: &Node,
    ) {
        let closed = PoolBounds { max: [(Resource::Cpu, Bound::Amount(0))].into(), ..PoolBounds::default() };
        let home =
            own.default_label.as_ref().filter(|label| !is_parent && own.partitions.contains_key(*label));
        if let Some(label) = home {
            self.plan.remark(node, format!("jobs in {path} go to {label} unless they say otherwise; here they cannot use the pool `default`"));
        }
        for pool in Vec::from_iter(self.plan.pools.iter().cloned().chain([DEFAULT_POOL.into()])) {
            let bounds = match own.partitions.get(&pool).filter(|_| home.is_none() || *pool != *DEFAULT_POOL)
            {
                None => closed.clone(),
                Some(bounds) => {
                    let mut bounds = PoolBounds {
                        guaranteed: bounds.guaranteed.clone(),
                        max: binding(bounds.max.clone()),
                    };
                    self.plan.reconcile(&mut bounds, path, node);
                    bounds
                }
            };
            match *pool == *DEFAULT_POOL {
                // A cap that names no pool would apply in every pool.
                true if self.plan.pools.is_empty() => settings.bare = bounds,
                true => {
                    settings.bare.guaranteed = bounds.guaranteed;
                    settings.pools.insert(pool, PoolBounds { max: bounds.max, ..PoolBounds::default() });
                }
                false => drop(settings.pools.insert(pool, bounds)),
            }
        }
    }

    /// YARN's user limit is a multiple of the guarantee in each partition. Allot's applies in every pool, so
    /// the largest is used.
    fn user_max(
        &mut self,
        given: Option<&Node>,
        own: &Standing,
        path: &QueuePath,
        node: &Node,
    ) -> Result<Bounds, ParseError> {
        let factor = given.map(Node::number::<f64>).transpose()?.unwrap_or(1.0);
        let mut caps = Bounds::new();
        for resource in CPU_AND_MEMORY.into_iter().filter(|_| factor > 0.0) {
            let each = own
                .partitions
                .values()
                .filter_map(|bounds| bounds.guaranteed.get(&resource))
                .filter(|bound| !is_zero(**bound));
            let each = Vec::from_iter(each.map(|bound| scaled(*bound, factor)));
            if each.iter().any(|bound| *bound != each[0]) {
                self.plan.remark(given.unwrap_or(node), format!("a user's limit in {path} differs between node labels; here the largest holds in every pool"));
            }
            let largest = each
                .into_iter()
                .map(Some)
                .reduce(|a, b| Some(if exceeds(a?, b?)? { a? } else { b? }))
                .flatten();
            let is_moot = |cap: &Bound| {
                own.partitions.values().all(|bounds| {
                    bounds.max.get(&resource).and_then(|max| exceeds(*max, *cap)) == Some(false)
                })
            };
            caps.extend(largest.filter(|cap| !is_moot(cap)).map(|cap| (resource.clone(), cap)));
        }
        if given.is_none() && !caps.is_empty() {
            self.plan.remark_at(None, "where there is no `user-limit-factor`, one user cannot pass the queue's capacity, as in YARN; remove `user_max` to lift that");
        }
        Ok(binding(caps))
    }

    /// Reads the cluster-wide settings. Sites keep the keys for preemption in this file or in yarn-site.xml.
    fn cluster(&mut self) -> Result<(), ParseError> {
        let properties = self.properties;
        for (user, node) in properties.like("user.", ".max-parallel-apps") {
            self.plan.limit_user(user, node.mark().number()?, node);
        }
        if let Some(calculator) =
            properties.global("resource-calculator").filter(|it| !it.value().contains("Dominant"))
        {
            self.plan.leave_out(calculator, "Allot looks at every resource, not at memory alone");
        }
        let switch = properties.global("yarn.resourcemanager.scheduler.monitor.enable");
        let is_on = switch.map_or_else(
            || properties.like("", ".disable_preemption").next().is_some(),
            |switch| switch.says("true"),
        );
        if switch.is_none() {
            self.plan.remark_at(None, match is_on {
                true => "preemption is set in yarn-site.xml, which is not read; since this file exempts queues from it, it is taken to be on",
                false => "preemption is set in yarn-site.xml, which is not read, so it is taken to be off; to take guarantees back, set root's `preemption.guarantee_timeout`",
            });
        }
        let root = &mut self.plan.queues.entry(QueuePath::root()).or_default().settings;
        root.user_max_running_jobs =
            properties.global("user.max-parallel-apps").map(Node::number).transpose()?;
        if !is_on {
            root.set_timeout("guarantee_timeout", None);
        }
        if let Some(wait) = properties.global(&format!("{MONITOR}.max_wait_before_kill")) {
            root.set_timeout("grace", Some(Duration::from_millis(wait.number::<u32>()?.into())));
        }
        for (theirs, ours) in
            [("observe_only", "observe_only"), ("intra-queue-preemption.enabled", "within_queue")]
        {
            if properties
                .global(&format!("{MONITOR}.{theirs}"))
                .is_some_and(|flag| is_on && flag.says("true"))
            {
                root.preemption.entry(ours).or_insert(true.into());
            }
        }
        Ok(())
    }
}
