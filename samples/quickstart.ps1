<#
.SYNOPSIS
Goes from a fresh clone to a chat: makes a virtual environment, installs deltaport, and runs a model.

.EXAMPLE
powershell -ExecutionPolicy Bypass -File samples\quickstart.ps1 -Model Qwen/Qwen3.5-0.8B
#>
param(
    # A Hugging Face name or a checkpoint folder.
    [string] $Model = "HuggingFaceTB/SmolLM2-135M-Instruct",
    # Answer this one message and exit.
    [string] $Prompt,
    # The program of Python 3.14. By default, Windows' launcher finds it.
    [string] $Python
)
$ErrorActionPreference = "Stop"

function Invoke-Checked([string] $Program, [string[]] $Arguments) {
    # PowerShell goes on after a program fails, unless it is told otherwise.
    & $Program @Arguments
    if ($LASTEXITCODE -ne 0) { exit $LASTEXITCODE }
}

$Model = $Model.TrimEnd("\", "/")
$root = Split-Path $PSScriptRoot
$venv = Join-Path $root ".venv"
$venvPython = Join-Path $venv $(if ($env:OS -eq "Windows_NT") { "Scripts\python.exe" } else { "bin/python" })

if (-not (Test-Path -LiteralPath $venvPython)) {
    if ($Python) { Invoke-Checked $Python @("-m", "venv", $venv) }
    else { Invoke-Checked "py" @("-3.14", "-m", "venv", $venv) }
}
Invoke-Checked $venvPython @("-m", "pip", "install", "--quiet", "--editable", "$root[build]")
$chat = @("-m", "deltaport", "run", $Model)
if ($Prompt) { $chat += @("--prompt", $Prompt) }
Invoke-Checked $venvPython $chat
