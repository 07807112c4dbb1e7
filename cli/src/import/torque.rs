//! Torque's own files: a `print server` dump, `server_priv/nodes` and `mom_priv/config`.

use std::collections::BTreeSet;

use pbs_crds::attributes::{self, Acl};
use pbs_syntax::{
    ErrorCode, Refusal,
    qmgr::{Command, Kind, Operation, Setting, Statement, Verb, statements},
    torque_files::{self, Parameter},
};
use serde_json::from_value;

use super::site::Site;

/// The default of `$status_update_time`, in which `$node_check_interval` counts.
const STATUS_SECONDS: u32 = 45;

/// Whether someone may get in who should not, if this attribute is lost.
fn restricts(attribute: &str) -> bool {
    let attribute = attribute.to_ascii_lowercase();
    let only_grant =
        ["acl_logic_or", "acl_group_sloppy", "acl_roots", "acl_user_hosts", "acl_group_hosts"];
    attribute.starts_with("acl_") && !only_grant.contains(&attribute.as_str())
        || ["authorized_users", "from_route_only"].contains(&attribute.as_str())
}

pub fn read_dump(site: &mut Site, text: &str) -> Result<(), Refusal> {
    site.has_all_queues = true;
    // A dump leaves out what is at Torque's default.
    site.set(Kind::Server, "", "scheduling", false);
    let (mut at_risk, statements) = (BTreeSet::new(), statements(text));
    if statements.is_empty() {
        return Err(ErrorCode::BadInput.because("it holds no commands"));
    }
    for (line, text) in statements {
        site.line = line;
        let result = text.parse().and_then(|statement| match statement {
            Statement::Command(command) => carry_out(site, command, &mut at_risk),
            Statement::Help | Statement::Quit => Ok(()),
        });
        result.map_err(|refusal| refusal.within(format!("line {line}")))?;
    }

    site.line = 0;
    for ((kind, name), spec) in site.specs.clone() {
        let queue = (kind == Kind::Queue).then_some(name.as_str());
        let list = |field: &str| from_value::<Vec<String>>(spec[field].clone()).unwrap_or_default();
        let only_refuses = |(field, switch): (&str, &str)| {
            Acl::new(&list(field), Some(spec[switch] == true)).only_refuses()
        };
        if at_risk.contains(&(kind, name.clone())) {
            site.shut(queue, "an access rule could not be imported");
        } else if [("aclUsers", "aclUserEnable"), ("aclHosts", "aclHostEnable")]
            .into_iter()
            .any(only_refuses)
        {
            site.shut(
                queue,
                "a list of only -NAME entries admits nobody in Torque, and everyone else here",
            );
        }
        if kind == Kind::Queue && spec["aclHostEnable"] == false && spec["aclHosts"].is_array() {
            site.note(format!(
                "queue {name} has acl_hosts switched off; if Maui took them for its nodes, give those a property \
                 and set resources_default.neednodes"
            ));
        }
    }
    if site.server()["submitHosts"].is_null() {
        site.note("there are no submit_hosts, and Torque's own host is not one by itself; add the login nodes to submitHosts");
    }
    Ok(())
}

fn carry_out(
    site: &mut Site,
    command: Command,
    at_risk: &mut BTreeSet<(Kind, String)>,
) -> Result<(), Refusal> {
    let Command { verb, kind, mut names, settings } = command;
    if kind == Kind::Server {
        names = vec![String::new()];
    } else if names.is_empty() {
        return Err(ErrorCode::BadInput.because(format!("name the {kind}")));
    }
    for name in &names {
        match verb {
            Verb::Create => site.create(kind, name)?,
            Verb::Set | Verb::Unset => _ = site.spec(kind, name)?,
            _ => return Err(ErrorCode::BadInput.because("a dump has only create, set and unset")),
        }
        match site.edit(kind, name, &settings) {
            Ok(()) => continue,
            // `print node` includes what the nodes report.
            Err(refusal) if refusal.code == ErrorCode::ReadOnly && kind == Kind::Node => continue,
            Err(refusal) if kind == Kind::Reservation => return Err(refusal),
            Err(_) => {}
        }
        for setting in &settings {
            if !site.apply(kind, name, setting.clone())
                && restricts(&setting.attribute)
                && kind != Kind::Node
            {
                at_risk.insert((kind, attributes::object_name(kind, name)?));
            }
        }
    }
    Ok(())
}

pub fn read_nodes(site: &mut Site, text: &str) -> Result<(), Refusal> {
    for (line, node) in torque_files::read_nodes(text)? {
        site.line = line;
        let mut settings: Vec<_> = node
            .settings
            .iter()
            .map(|(name, value)| Setting::new(name, Operation::Set, value))
            .collect();
        if !settings.iter().any(|setting| setting.attribute.eq_ignore_ascii_case("np")) {
            site.note("with no np a node has one slot, as in Torque; remove np from the result to offer all its cores");
            settings.push(Setting::new("np", Operation::Set, 1));
        }
        settings.extend(
            node.properties.iter().map(|word| Setting::new("properties", Operation::Add, word)),
        );
        for name in &node.names {
            // Older versions mark time-shared nodes so.
            let name = name.strip_suffix(":ts").unwrap_or(name);
            site.create(Kind::Node, name)
                .map_err(|refusal| refusal.within(format!("line {line}")))?;
            settings.iter().for_each(|setting| _ = site.apply(Kind::Node, name, setting.clone()));
        }
    }
    Ok(())
}

fn path(value: &str) -> Option<String> {
    (value.starts_with('/') && !value.contains(' ')).then(|| value.to_owned())
}

fn seconds(value: &str) -> Option<u32> {
    value.parse().ok().filter(|seconds| (1..=86_400).contains(seconds))
}

fn load(value: &str) -> Option<f64> {
    value.parse().ok().filter(|load: &f64| load.is_finite() && *load > 0.0)
}

pub fn read_mom_config(site: &mut Site, text: &str) -> Result<(), Refusal> {
    let parameters = torque_files::read_parameters(text)?;
    let update = parameters.iter().rfind(|(_, parameter)| parameter.name == "$status_update_time");
    let update =
        update.and_then(|(_, parameter)| seconds(&parameter.value)).unwrap_or(STATUS_SECONDS);
    let mut health = pbs_crds::HealthChecks::default();
    for (line, Parameter { name, value, .. }) in &parameters {
        site.line = *line;
        let template = &mut site.template;
        let taken = match name.as_str() {
            "$tmpdir" => path(value).map(|path| template.scratch_dir = Some(path)),
            "$prologalarm" => seconds(value).map(|time| template.script_timeout = Some(time)),
            "$node_check_script" => path(value).map(|path| health.script = Some(path)),
            "$max_load" => load(value).map(|load| health.max_load = Some(load)),
            "$ideal_load" => load(value).map(|load| health.ideal_load = Some(load)),
            "$node_check_interval" => {
                let mut words = value.split(',').map(str::trim);
                let count = words.clone().find_map(seconds);
                if words.any(|word| word.parse::<u32>().is_err()) {
                    site.no_equivalent(
                        "a check at a job's start or end",
                        "call the script from the prologue",
                    );
                }
                count.map(|count| {
                    health.interval_seconds = Some(count.saturating_mul(update).min(86_400))
                })
            }
            "$usecp" => shared_path(value).map(|path| {
                site.apply(Kind::Server, "", Setting::new("shared_paths", Operation::Add, path));
            }),
            _ => None,
        };
        if taken.is_none() {
            site.no_equivalent(format!("{name} {value}").trim_end(), mom_reason(name));
        }
    }
    site.template.health = Some(health).filter(|health| *health != Default::default());
    site.line = 0;
    site.note("if mom_priv holds prologues or epilogues, set the node template's scriptDir to it");
    Ok(())
}

/// The directory of `*:/home /home`, if it has one name everywhere.
fn shared_path(value: &str) -> Option<String> {
    let (remote, local) = value.split_once(':')?.1.split_once(' ')?;
    let is_same = remote.trim_end_matches('/') == local.trim_end_matches('/');
    path(local).filter(|path| is_same && !path.contains(','))
}

fn mom_reason(name: &str) -> &'static str {
    match name {
        "$usecp" => "a shared path must be the same on every host",
        "$pbsserver" | "$pbsclient" | "$restricted" | "$clienthost" => {
            "agents find the operator by themselves"
        }
        "$status_update_time" | "$check_poll_time" => "nodes report changes as they happen",
        "$spool_as_final_name" | "$nospool_dir_list" | "$rcpcmd" => {
            "output goes straight to shared paths, and is otherwise delivered"
        }
        "$ignwalltime" | "$igncput" | "$ignmem" | "$ignvmem" => "limits are always enforced",
        "$use_smt" => "a slot is a core with its threads, unless np counts threads",
        _ if name.starts_with("$log") => "the agent logs to its pod's output",
        _ if !name.starts_with('$') => "give the nodes a property instead",
        _ => "",
    }
}
