//! Manual pages and shell completions, written from the commands' definitions.

use std::{fs, io, path::Path};

use clap_complete::{Generator, Shell};

/// Where each shell looks, below a prefix such as `/usr/local/share`.
const COMPLETIONS: [(Shell, &str); 3] = [
    (Shell::Bash, "bash-completion/completions"),
    (Shell::Zsh, "zsh/site-functions"),
    (Shell::Fish, "fish/vendor_completions.d"),
];

/// Covers `program`, which is `kube-pbs` with all its subcommands, and each link to it.
pub fn write_manuals(program: clap::Command, share: &Path) -> io::Result<()> {
    let is_link = |command: &&clap::Command| pbs_protocol::COMMANDS.contains(&command.get_name());
    let links: Vec<_> = program.get_subcommands().filter(is_link).cloned().collect();
    for mut command in links.into_iter().chain([program]) {
        let pages = share.join("man/man1");
        fs::create_dir_all(&pages)?;
        clap_mangen::generate_to(command.clone(), pages)?;

        let name = command.get_name().to_owned();
        for (shell, directory) in COMPLETIONS {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut command, &name, &mut script);
            fs::create_dir_all(share.join(directory))?;
            fs::write(share.join(directory).join(shell.file_name(&name)), script)?;
        }
    }
    Ok(())
}
