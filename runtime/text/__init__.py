"""Between text and tokens: messages, the chat template, replies, tool calls and saved chats."""
